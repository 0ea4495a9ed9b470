"""The CPU time of `prepare` for each node, on graphs of several shapes and two sizes. It should not grow.

usage: python -m benchmarks.scaling [--nodes 5000 50000] [SHAPE ...]
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper
from onnx.helper import make_node

import sonnx_q

WIDTH = 8
WEIGHTS = {
    "w": np.eye(WIDTH, dtype=np.float32),
    "codes": np.eye(WIDTH, dtype=np.int8),
    "scale": np.float32(0.5),
    "zero": np.int8(0),
    "yes": np.True_,
}
Block = Callable[[str, str], Iterator[NodeProto]]
"""The nodes that lead from one value to the next."""


def chain(x: str, y: str) -> Iterator[NodeProto]:
    yield make_node("Tanh", [x], [y])


def moves(x: str, y: str) -> Iterator[NodeProto]:
    yield make_node("Transpose", [x], [f"{y}t"])
    yield make_node("Identity", [f"{y}t"], [y])


def residual(x: str, y: str) -> Iterator[NodeProto]:
    yield make_node("MatMul", [x, "w"], [f"{y}p"])
    yield make_node("Relu", [f"{y}p"], [f"{y}r"])
    yield make_node("Add", [f"{y}r", x], [y])


def quantized(x: str, y: str) -> Iterator[NodeProto]:
    yield make_node("QuantizeLinear", [x, "scale", "zero"], [f"{y}q"])
    yield make_node("DequantizeLinear", [f"{y}q", "scale", "zero"], [f"{y}x"])
    yield make_node("DequantizeLinear", ["codes", "scale", "zero"], [f"{y}w"])
    yield make_node("MatMul", [f"{y}x", f"{y}w"], [y])


def constants(x: str, y: str) -> Iterator[NodeProto]:
    yield make_node("Constant", [], [f"{y}c"], value=numpy_helper.from_array(np.ones(WIDTH, np.float32)))
    yield make_node("Add", [x, f"{y}c"], [y])


def folded(x: str, y: str) -> Iterator[NodeProto]:
    """Each constant is computed from the one before."""
    yield make_node("Neg", ["w" if x == "x" else f"{x}c"], [f"{y}c"])
    yield make_node("Add", [x, f"{y}c"], [y])


def fan_out(x: str, y: str) -> Iterator[NodeProto]:
    yield make_node("Softmax", ["x"], [f"{y}s"])
    yield make_node("Max", [x, f"{y}s"], [y])


def expanded(x: str, y: str) -> Iterator[NodeProto]:
    """A composite operator, which is rewritten at load."""
    yield make_node("Sum", [x, "x", "w"], [y])


def namesakes(x: str, y: str) -> Iterator[NodeProto]:
    yield make_node("Softmax", [x], [y], name="same")


def branches(x: str, y: str) -> Iterator[NodeProto]:
    body = helper.make_graph([make_node("Neg", [x], [f"{y}b"])], "", [], [onnx.ValueInfoProto(name=f"{y}b")])
    yield make_node("If", ["yes"], [y], then_branch=body, else_branch=body)


def dequantized(x: str, y: str) -> Iterator[NodeProto]:
    """Nothing but pairs, each of which a neighbour could take in."""
    yield make_node("QuantizeLinear", [x, "scale", "zero"], [f"{y}q"])
    yield make_node("DequantizeLinear", [f"{y}q", "scale", "zero"], [y])


def biases(x: str, y: str) -> Iterator[NodeProto]:
    """One GEMM, whose epilogue every later node could join."""
    yield make_node("MatMul" if x == "x" else "Add", [x, "w"], [y])


SHAPES = {
    block.__name__: block
    for block in (
        chain,
        moves,
        residual,
        quantized,
        constants,
        folded,
        fan_out,
        expanded,
        namesakes,
        branches,
        dequantized,
        biases,
    )
}


def model_of(block: Block, count: int) -> onnx.ModelProto:
    nodes, last = list[NodeProto](), "x"
    while len(nodes) < count:
        nodes += block(last, last := f"v{len(nodes)}")
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [WIDTH, WIDTH]) for n in ("x", last))
    weights = [numpy_helper.from_array(np.asarray(w), name) for name, w in WEIGHTS.items()]
    graph = helper.make_graph(nodes, "scaling", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def seconds_per_node(model: onnx.ModelProto) -> float:
    gc.collect()
    start = time.process_time()
    sonnx_q.prepare(model)
    return (time.process_time() - start) / len(model.graph.node)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--nodes", type=int, nargs=2, default=[5000, 50000])
    options = parser.parse_args()
    print(f"{'µs a node':<12}{options.nodes[0]:>8}{options.nodes[1]:>8}{'ratio':>8}")
    for name in options.shapes:
        seconds_per_node(model_of(SHAPES[name], 20))  # pays for what is done once in a process
        few, many = (seconds_per_node(model_of(SHAPES[name], count)) for count in options.nodes)
        print(f"{name:<12}{few * 1e6:>8.0f}{many * 1e6:>8.0f}{many / few:>8.2f}", flush=True)


if __name__ == "__main__":
    main()
