"""Convert a float32 model to a mix of float32 and float16 or bfloat16. See docs/autocast.md."""

from sonnx_q.autocast import precisionconverter
from sonnx_q.autocast._convert import convert_to_mixed_precision

__all__ = ["convert_to_mixed_precision", "precisionconverter"]
