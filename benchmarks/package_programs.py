"""Programs that use ONNX Runtime through other packages, and know nothing of sonnx_q.

usage: python benchmarks/package_programs.py NAME COUNT

Each handles COUNT inputs, and prints JSON: its engine, its results, and when each was ready.
"""

import io
import json
import subprocess
import sys
import sysconfig
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

Result = tuple[list[Any], list[float]]
"""What must be equal in two engines, and what must be close."""
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "exceptions", "class")).split())


def passage(index: int, length: int) -> str:
    return (PROSE * 2)[index * length % len(PROSE) :][:length]


def rapidocr(count: int) -> Iterator[Result]:
    """Pages of 20 lines."""
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    engine = RapidOCR()
    for index in range(count):
        page, lines = Image.new("RGB", (960, 1000), "white"), textwrap.wrap(passage(index, 1400), 64)[:20]
        ImageDraw.Draw(page).multiline_text((40, 30), "\n".join(lines), "black", spacing=22, font_size=26)
        found: Any = engine(page)
        yield [found.txts, found.boxes.tolist()], list(found.scores)


def magika(count: int) -> Iterator[Result]:
    """Scripts and binaries from Python's own library."""
    from magika import Magika

    engine, library = Magika(), Path(sysconfig.get_path("stdlib"))
    files = sorted(
        path for pattern in ("*.*", "lib-dynload/*", "venv/*/*/*") for path in library.glob(pattern)
    )
    files = [path for path in files if path.is_file()]
    for index in range(count):
        found = engine.identify_path(files[index * 37 % len(files)])
        yield [str(found.output.label)], [found.score]


def faster_whisper(count: int) -> Iterator[Result]:
    """The same minute or so of speech by Debian's espeak-ng, each time from a later sample."""
    from faster_whisper import decode_audio
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    sound = decode_audio(io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", passage(0, 1000)])))
    for index in range(count):
        yield get_speech_timestamps(sound[index * 100 :], VadOptions(min_silence_duration_ms=200)), []


def optimum(count: int) -> Iterator[Result]:
    """Batches of 8 passages of 500 characters, through all-MiniLM-L6-v2."""
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    net = ORTModelForFeatureExtraction.from_pretrained(name, subfolder="onnx", file_name="model.onnx")
    for index in range(count):
        batch = tokenizer([passage(8 * index + i, 500) for i in range(8)], padding=True, return_tensors="pt")
        yield [], np.ravel(net(**batch).last_hidden_state.mean(1)).tolist()


PROGRAMS: dict[str, Callable[[int], Iterator[Result]]] = {
    program.__name__: program for program in (rapidocr, magika, faster_whisper, optimum)
}

if __name__ == "__main__":
    results, times = zip(*((x, time.time()) for x in PROGRAMS[sys.argv[1]](int(sys.argv[2]))), strict=True)
    engine = sys.modules["onnxruntime"].InferenceSession.__module__.partition(".")[0]
    print(json.dumps({"engine": engine, "results": results, "times": times}))
