"""Text from language models: `LanguageModel`, and the types that it hands out."""

from sonnx_q.generation.context import Context
from sonnx_q.generation.model import LanguageModel
from sonnx_q.generation.stream import Generation

__all__ = ["Context", "Generation", "LanguageModel"]
