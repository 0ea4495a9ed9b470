"""Size and error of real models under each scheme and algorithm, as the table of docs/quantization.md.

usage: python -m benchmarks.quality [MODEL [SCHEME[:ALGORITHM] ...]] [--options JSON]

Language models are calibrated on Python's reference manual and judged on the text of the Apache licence.
Image models are calibrated on 16 crops of two photographs and judged on 16 others.
"""

import argparse
import json
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import sonnx_q
from benchmarks import workloads
from benchmarks.inputs import Feed, crops, passages
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.source import ModelOrPath

ROWS = {
    "resnet50": ["int8:minmax", "int8:percentile", "int8:entropy", "int8:mse", "int8"],
    "vit": ["int8:minmax", "int8:smoothquant", "int8"],
    "minilm": [
        *("int8:minmax", "int8:mse", "int8:smoothquant", "int8", "fp8"),
        *("int4:rtn", "int4:awq", "int4:gptq", "int4", "nvfp4", "mxfp4"),
    ],
    "smollm2": ["int4:rtn", "int4"],
}


def data_for(model: str) -> tuple[list[Feed], list[Feed]]:
    """Feeds to calibrate on, and others to judge on."""
    if model in ("resnet50", "vit"):
        feeds = [{"image": image[None]} for image in crops(32, seed=1)]
        return feeds[:16], feeds[16:]
    repository, feed, length = (
        (workloads.MINILM, workloads.encoder_feed, 128)
        if model == "minilm"
        else (workloads.SMOLLM2, workloads.decoder_feed, 256)
    )
    licence = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    seen = passages(repository, topics["types"], 32, length)
    unseen = passages(repository, licence, 6, length)
    return [feed(ids) for ids in seen], [feed(ids) for ids in unseen]


def first_outputs(model: ModelOrPath, feeds: list[Feed]) -> Array:
    rep = sonnx_q.prepare(model)
    return np.concatenate([rep.run(feed)[0] for feed in feeds])


def divergence(expected: Array, found: Array) -> float:
    """The mean KL divergence between two sets of logits."""
    p, q = (x - x.max(-1, keepdims=True) for x in (expected, found))
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (p, q))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def print_rows(model: str, rows: list[str], options: dict[str, Any]) -> None:
    path, (seen, unseen) = workloads.path_of(f"{model}_fp32"), data_for(model)
    expected = first_outputs(path, unseen)
    for row in rows:
        scheme, _, algorithm = row.partition(":")
        start = time.process_time()
        quantized = sonnx_q.quantize(path, scheme, seen, algorithm=algorithm or None, **options)
        seconds, found = time.process_time() - start, first_outputs(quantized, unseen)
        if model == "smollm2":
            error = f"KL {divergence(expected, found):.3f}"
        else:
            error = f"{np.linalg.norm(found - expected) / np.linalg.norm(expected):.3f}"
        record = {entry.key: entry.value for entry in quantized.metadata_props}["sonnx_q.quantize"]
        steps = f"`{json.loads(record)['algorithm']}`" + ("" if algorithm else " (default)")
        size = f"{quantized.ByteSize() / 1e6:.1f} of {path.stat().st_size / 1e6:.0f}"
        print(f"| {model} | {scheme} | {steps} | {size} | {error} | {seconds:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", choices=ROWS)
    parser.add_argument("rows", nargs="*", metavar="scheme[:algorithm]")
    parser.add_argument("--options", type=json.loads, default={}, help="for `quantize`")
    arguments = parser.parse_args()
    print("| Model | Scheme | Algorithm | Size, MB | Error | CPU seconds |\n|---|---|---|--:|--:|--:|")
    for model in [arguments.model] if arguments.model else ROWS:
        print_rows(model, arguments.rows or ROWS[model], arguments.options)


if __name__ == "__main__":
    main()
