"""One decoder with random 4-bit weights, as onnxruntime-genai's builder would write it and as a GGUF file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.workloads import FOLDER
from sonnx_q.formats.dtypes import Array

# The sizes of Llama 3.2 1B, whose embedding table is its output layer too.
LAYERS, WIDTH, HIDDEN, VOCABULARY = 16, 2048, 8192, 128256
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 64
CONTEXT, EPSILON, ROPE_BASE, BLOCK = 4096, 1e-5, 500000.0, 32
# As [outputs, inputs], under GGUF's names.
_LAYER = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_v": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}
SHAPES = {"token_embd": (VOCABULARY, WIDTH)} | {
    f"blk.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in _LAYER.items()
}
PARAMETERS = sum(outputs * inputs for outputs, inputs in SHAPES.values())


def bytes_of_a_token(context: int) -> int:
    """What it must read: 4-bit codes with a float16 scale for each block, and a float16 KV cache."""
    return PARAMETERS // 2 + PARAMETERS // BLOCK * 2 + context * LAYERS * 2 * KV_HEADS * HEAD_SIZE * 2


class _Matrix(NamedTuple):
    """weight = (code - 8) * scale"""

    name: str
    codes: Array
    """[outputs, blocks, BLOCK]"""
    scales: Array


def _matrices() -> Iterator[_Matrix]:
    random = np.random.default_rng(0)
    for name, (outputs, inputs) in SHAPES.items():
        blocks = outputs, inputs // BLOCK
        scales = random.uniform(0.05, 0.15, blocks) / np.sqrt(inputs)
        yield _Matrix(name, random.integers(1, 16, (*blocks, BLOCK), np.uint8), scales.astype(np.float16))


def nodes() -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def node(op_type: str, inputs: list[str], *more_outputs: str, **attributes: Any) -> str:
        domain = "" if onnx.defs.has(op_type) else "com.microsoft"
        outputs = [f"v{len(nodes)}", *more_outputs]
        nodes.append(helper.make_node(op_type, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def linear(x: str, name: str) -> str:
        sizes = dict(zip("NK", SHAPES[name], strict=True))
        return node("MatMulNBits", [x, name, f"{name}.scales"], bits=4, block_size=BLOCK, **sizes)

    def norm(x: str) -> str:
        return node("RMSNormalization", [x, "gain"], epsilon=EPSILON)

    seen = node("ReduceSum", ["attention_mask", "one"], keepdims=0)
    last = node("Cast", [node("Sub", [seen, "one"])], to=TensorProto.INT32)
    total = node("Cast", [node("Shape", ["attention_mask"], start=1)], to=TensorProto.INT32)
    table = node("Reshape", ["token_embd", "table_shape"])
    x = node("GatherBlockQuantized", [table, "input_ids", "token_embd.scales"], bits=4, block_size=BLOCK)
    for i in range(LAYERS):
        normed = norm(x)
        projected = [linear(normed, f"blk.{i}.attn_{part}") for part in "qkv"]
        past, present = ([f"{when}.{i}.key", f"{when}.{i}.value"] for when in ("past_key_values", "present"))
        options = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1, "rotary_interleaved": 1}
        mixed = node(
            "GroupQueryAttention", [*projected, *past, last, total, "cos", "sin"], *present, **options
        )
        x = node("Add", [x, linear(mixed, f"blk.{i}.attn_output")])
        normed = norm(x)
        gate, up = (linear(normed, f"blk.{i}.ffn_{part}") for part in ("gate", "up"))
        gated = node("Mul", [node("Mul", [gate, node("Sigmoid", [gate])]), up])
        x = node("Add", [x, linear(gated, f"blk.{i}.ffn_down")])
    linear(norm(x), "token_embd")
    nodes[-1].output[0] = "logits"
    return nodes


def without_matrices(body: list[onnx.NodeProto]) -> onnx.ModelProto:
    angles = np.outer(np.arange(CONTEXT), ROPE_BASE ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False))
    constants: dict[str, Array] = {
        "one": np.array([1]),
        "table_shape": np.array([VOCABULARY, WIDTH // 2]),
        "gain": np.ones(WIDTH, np.float32),
        "cos": np.cos(angles).astype(np.float32),
        "sin": np.sin(angles).astype(np.float32),
    }

    def caches(when: str, length: str) -> list[onnx.ValueInfoProto]:
        shape: list[int | str] = ["batch", KV_HEADS, length, HEAD_SIZE]
        names = (f"{when}.{i}.{part}" for i in range(LAYERS) for part in ("key", "value"))
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]

    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", length])
        for name, length in (("input_ids", "new"), ("attention_mask", "total"))
    ]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "new", VOCABULARY])
    ports = [*inputs, *caches("past_key_values", "past")], [logits, *caches("present", "total")]
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(body, "decoder", *ports), opset_imports=opsets, ir_version=11)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
    return model


def _write_onnx(folder: Path) -> None:
    model = without_matrices(nodes())
    for name, codes, scales in _matrices():
        arrays = {name: codes[..., ::2] | codes[..., 1::2] << 4, f"{name}.scales": scales.astype(np.float32)}
        model.graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in arrays.items())
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))


def _write_gguf(path: Path) -> None:
    """A block of Q4_0 is its scale, and then 16 bytes that hold codes j and j + 16."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    integers = {
        "block_count": LAYERS,
        "context_length": CONTEXT,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "vocab_size": VOCABULARY,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
    }
    for key, number in integers.items():
        writer.add_uint32(f"llama.{key}", number)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_tokenizer_model("none")
    for name, codes, scales in _matrices():
        blocks = np.dstack([scales[..., None].view(np.uint8), codes[..., :16] | codes[..., 16:] << 4])
        writer.add_tensor(
            f"{name}.weight", blocks.reshape(len(blocks), -1), raw_dtype=gguf.GGMLQuantizationType.Q4_0
        )
    for name in ("output", *(f"blk.{i}.{part}" for i in range(LAYERS) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()


def folder_of_both() -> Path:
    """It holds model.onnx and model.gguf, with the same weights."""
    if not (folder := FOLDER / "random_1b").exists():
        (unfinished := folder.with_suffix(".unfinished")).mkdir(parents=True, exist_ok=True)
        _write_onnx(unfinished)
        _write_gguf(unfinished / "model.gguf")
        unfinished.replace(folder)
    return folder
