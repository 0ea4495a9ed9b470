"""From standard Q/DQ to the operators by which a runtime reaches its fast kernels. Codes stay as they are."""

import onnx_ir as ir

from sonnx_q.quantization.ptq.lowering.dynamic import quantize_inputs_in_each_run
from sonnx_q.quantization.ptq.lowering.onnxruntime import lower_for_onnxruntime
from sonnx_q.quantization.ptq.recipe import Recipe


def lower(model: ir.Model, recipe: Recipe) -> set[str]:
    """In place. Gives the names of the layers that have taken the dynamic form."""
    dynamic = quantize_inputs_in_each_run(model, recipe.target.dynamic_ops) if recipe.dynamic else set()
    if recipe.target_name == "onnxruntime":
        lower_for_onnxruntime(model)
    return dynamic
