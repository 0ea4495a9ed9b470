"""The code in the manual's pages, and the language model that it is given."""

import re
from pathlib import Path

from tests.generation import decoders

DOCS = Path(__file__).parents[2] / "docs"


def blocks_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```$", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def write_language_model(folder):
    decoders.genai(folder)
    decoders.add_tokenizer(folder)
