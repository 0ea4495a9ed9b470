"""Time and memory to calibrate and write a float32 decoder of 1B parameters, whose weights are random.

usage: python -m benchmarks.large_model [--feeds COUNT] [--tokens COUNT] [--options JSON]

Needs Linux, for /proc, and about 12 GB of disk: 5 GB for the model, and the rest in TMPDIR while it runs.
"""

import argparse
import json
import multiprocessing
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

import sonnx_q
from benchmarks import random_decoder as decoder
from benchmarks.inputs import Feed
from benchmarks.workloads import FOLDER


def _widened(node: onnx.NodeProto) -> onnx.NodeProto:
    if node.op_type == "GatherBlockQuantized":
        return helper.make_node("Gather", ["token_embd", node.input[1]], node.output)
    if node.op_type == "MatMulNBits":
        weight = "head" if node.input[1] == "token_embd" else node.input[1]
        return helper.make_node("MatMul", [node.input[0], weight], node.output)
    if node.input[0] == "token_embd":
        return helper.make_node("Transpose", ["token_embd"], ["head"])
    return node


def _write(folder: Path) -> None:
    model, random = decoder.without_matrices([_widened(x) for x in decoder.nodes()]), np.random.default_rng(0)
    with (folder / "model.onnx.data").open("wb") as file:
        for name, (outputs, inputs) in decoder.SHAPES.items():
            shape = (outputs, inputs) if name == "token_embd" else (inputs, outputs)
            weight = random.standard_normal(shape, np.float32)
            weight *= 0.5 / np.sqrt(inputs)
            tensor = model.graph.initializer.add(name=name, dims=shape, data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": "model.onnx.data", "offset": file.tell(), "length": file.write(weight.data)}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
    onnx.save(model, folder / "model.onnx")


def float_model() -> Path:
    if not (folder := FOLDER / "random_1b_fp32").exists():
        (unfinished := folder.with_suffix(".unfinished")).mkdir(parents=True, exist_ok=True)
        with multiprocessing.Pool(1) as pool:  # so that this process's peak is that of quantizing
            pool.apply(_write, [unfinished])
        unfinished.replace(folder)
    return folder / "model.onnx"


def feeds(count: int, tokens: int) -> list[Feed]:
    empty = np.zeros((1, decoder.KV_HEADS, 0, decoder.HEAD_SIZE), np.float32)
    caches = {
        f"past_key_values.{i}.{part}": empty for i in range(decoder.LAYERS) for part in ("key", "value")
    }
    rows = np.random.default_rng(1).integers(decoder.VOCABULARY, size=(count, 1, tokens))
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), **caches} for ids in rows]


def gigabytes(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e9


def measure(path: Path, calibration: list[Feed], options: dict[str, Any]) -> None:
    unmapped, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            unmapped.append(gigabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        wall, cpu = time.perf_counter(), time.process_time()
        sonnx_q.quantize(path, "int4", calibration, output=Path(folder) / "model.onnx", **options)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    done.set()
    print(f"{decoder.PARAMETERS / 1e9:.2f}B weights, {size / 1e6:.0f} MB: {wall:.0f} s, {cpu:.0f} CPU s")
    print(f"peak memory: {max(unmapped):.2f} GB beside mapped files, {gigabytes('VmHWM'):.2f} GB with them")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--feeds", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128, help="in each feed")
    parser.add_argument("--options", type=json.loads, default={"embeddings": True}, help="for `quantize`")
    arguments = parser.parse_args()
    measure(float_model(), feeds(arguments.feeds, arguments.tokens), arguments.options)


if __name__ == "__main__":
    main()
