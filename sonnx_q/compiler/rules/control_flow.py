"""If, Loop and Scan, whose bodies are plans."""

import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, NoKernel, lowering
from sonnx_q.compiler.step import Operand, Resources, Step
from sonnx_q.graph.nodes import captured_by, operands, subgraphs_of
from sonnx_q.kernels import control
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.ops.control_flow import empty_stack
from sonnx_q.ops.registry import attributes


def _captured(analysis: Lowering, node: ir.Node) -> list[ir.Value]:
    values = (x for body in subgraphs_of(node) for x in captured_by(body))
    return [x for x in dict.fromkeys(values) if not analysis.is_constant(x)]


@lowering("If")
def _if(analysis: Lowering, node: ir.Node) -> Step:
    captured, branches = (
        _captured(analysis, node),
        [attributes(node)[f"{side}_branch"] for side in ("then", "else")],
    )

    def kernel(resources: Resources) -> Kernel:
        return control.branch(*(resources.body(branch, captured) for branch in branches))

    return Step(kernel, [*operands(node, 1), *captured], node.outputs)


def _empty_stacks(node: ir.Node, body: ir.Graph, carried: int, first_result: int) -> list[Operand]:
    if not 0 <= carried <= len(node.outputs) or len(body.outputs) != first_result + len(node.outputs):
        raise NoKernel("the node does not have an output for each result of its body")
    return [empty_stack(body, position) for position in range(first_result + carried, len(body.outputs))]


@lowering("Loop")
def _loop(analysis: Lowering, node: ir.Node) -> Step:
    captured, body, carried = _captured(analysis, node), attributes(node)["body"], len(node.inputs[2:])
    inputs = [*operands(node, 2 + carried), *_empty_stacks(node, body, carried, 1), *captured]
    return Step(lambda resources: control.loop(resources.body(body, captured), carried), inputs, node.outputs)


@lowering("Scan")
def _scan(analysis: Lowering, node: ir.Node) -> Step:
    captured, attrs = _captured(analysis, node), attributes(node)
    carried = len(node.inputs) - attrs["num_scan_inputs"]
    empty = _empty_stacks(node, attrs["body"], carried, 0)

    def layout(side: str, count: int) -> control.Layout:
        return control.Layout(
            *(attrs[f"scan_{side}_{name}"] or [0] * count for name in ("axes", "directions"))
        )

    def kernel(resources: Resources) -> Kernel:
        body = resources.body(attrs["body"], captured)
        return control.scan(
            body, carried, layout("input", attrs["num_scan_inputs"]), layout("output", len(empty))
        )

    return Step(kernel, [*node.inputs, *empty, *captured], node.outputs)
