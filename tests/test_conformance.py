"""ONNX's own backend suite: the node cases, the simple models and the light real models."""

import re
import warnings

import pytest
from onnx.backend.test import BackendTest

import sonnx_q
from sonnx_q.ops import random
from tests.support import needs_onnx_1_24

FAILING = {
    r"bernoulli(_double|_seed)?(_expanded)?": "expects particular random numbers",
    r"logsoftmax_small_log_probability_\w+_axis_-?\d_expanded(_ver18)?": (
        "the spelled-out graph rounds 1 + tiny to 1 before its Log, but expects LogSoftmax's exact result"
    ),
    "attention_4d_causal_fp16_expanded": "expects Softmax to sum in float16, which differs by one last bit",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "expects ceil_mode's overhang to count as padding, unlike ONNX Runtime and PyTorch"
    ),
    "loop16_seq_none": "the suite's comparison cannot take a rank-0 tensor in a sequence",
}

# Before onnx 1.24, these were stamped with opset 6, or expected other results.
REVISED = (
    r"operator_(add\w+|basic|mm|(non_float_)?params|pow)|(AvgPool|BatchNorm|GLU|PReLU|PoissonNLL)\w*|Linear|Softsign"
    r"|maxunpool_export_with_output_shape|resize_downsample_scales_(cubic|linear)_align_corners"
    r"|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)

with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose as they are built
    CASES = dict(vars(BackendTest(sonnx_q).tests))


def marked(name):
    reasons = [reason for pattern, reason in FAILING.items() if re.fullmatch(pattern, name)]
    marks = [pytest.mark.xfail(reason=reason, strict=True) for reason in reasons]
    return pytest.param(name, marks=[*marks, needs_onnx_1_24] if re.fullmatch(REVISED, name) else marks)


@pytest.fixture(scope="module", autouse=True)
def _scratch_folder(tmp_path_factory):
    """The light models write their inputs to disk."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNX_MODELS", str(tmp_path_factory.mktemp("models")))
        yield


@pytest.mark.parametrize("name", [marked(n[5:-4]) for n in sorted(CASES) if re.fullmatch("test_.*_cpu", n)])
def test_case(name, monkeypatch):
    if name.startswith("bernoulli"):  # unseeded, ten draws now and then equal those that the case expects
        monkeypatch.setattr(random, "_process_seeds", [])
        random.seed_process(0)
    CASES[f"test_{name}_cpu"](None)
