"""No argument to a binding may crash the process: each call gives a result or an exception."""

import contextlib
import random

import ml_dtypes
import numpy as np
import pytest

from sonnx_q import _native
from tests.ops.cases import codes, ints, normal

DTYPES = [np.float32, np.float16, np.int64, np.int32, np.int8, np.uint8, bool, np.float64, ml_dtypes.int4]
NUMBERS = [-(2**63), -9, -2, -1, 0, 1, 2, 3, 4, 8, 16, 64, 2**47, 2**63 - 1]
IMAGE, WINDOW = (
    normal(1, 4, 5, 5),
    {"kernel": (2, 2), "strides": (1, 2), "before": (1, 0), "after": (0, 1), "dilations": (1, 1)},
)
BLOCKS = {
    "kind": "blocks",
    "weights": codes(np.int8, 1, 1, 32, 3).astype(ml_dtypes.int4),
    "block": 16,
    "scales": normal(2, 3),
}
PAIRS = {"packed_type": "int4", "scales": normal(2, 1)}
INTEGERS = {
    "kind": "int8",
    "weights": codes(np.int8, 1, 2, 8, 3),
    "offset": np.int32(0),
    "weight_zero": np.int32(1),
}
CELL = {
    "kind": "float32",
    "weights": normal(1, 1, 2, 6),
    "activations": "Tanh Relu Tanh",
    "parameters": normal(6),
}

# A call that works, for every kind of step: (kind, settings, inputs).
SEEDS = [
    ("attention", {"scale": 0.5, "masks": "add"}, [IMAGE, IMAGE, IMAGE, None, None, None, normal(5)]),
    (
        "attention",
        {
            "grouped": 1,
            "softcap": 2.0,
            "masks": "keep_where",
            "fills": normal(1),
            "empty_rows": "zero_if_masked",
        },
        [IMAGE, normal(1, 2, 140, 5), normal(1, 2, 140, 3), ints(20), ints(70), normal(1), normal(140) > 0],
    ),
    ("attention", {"rounded": "float16", "round_softmax": 1}, [IMAGE.astype(np.float16)] * 3),
    ("gather_columns", BLOCKS | {"type": "float16"}, [ints(2, -3)]),
    (
        "attention_gradient",
        {"scale": 0.5, "softcap": 2.0},
        [IMAGE, IMAGE, normal(1, 2, 70, 5), normal(1, 2, 70, 5), ints(20), ints(50), normal(1), normal(70)],
    ),
    ("normalize_gradient", {"center": 1}, [normal(40, 5), normal(40, 5), normal(5)]),
    ("gather_elements", {"axis": 1}, [normal(2, 3), ints(0, -1).reshape(2, 1)]),
    ("scatter_elements", {"axis": 1}, [normal(2, 3), ints(0, -1).reshape(2, 1), normal(2, 1)]),
    ("top_k", {"axis": 1, "largest": 1}, [IMAGE, ints(2)]),
    (
        "grouped_gemm",
        BLOCKS | {"experts": 2},
        [normal(2, 1, 32), ints(0, 1, 1, 0).reshape(2, 2), normal(2, 3), normal(2, 2)],
    ),
    (
        "dequantize_codebook",
        {"codebook": normal(16), "shape": (3, 7), "block": 16},
        [codes(np.uint8, 11), normal(2)],
    ),
    ("linear_attention", {"scale": 0.5}, [IMAGE, IMAGE, IMAGE, normal(1, 5, 5, 5), IMAGE, normal(1, 4, 5)]),
    ("causal_convolution", {"dilation": 2, "silu": 1}, [IMAGE[0], normal(2, 5), normal(5), normal(4, 2, 5)]),
    ("gather_nd", {"batch_dims": 1}, [IMAGE, ints(3, -1).reshape(1, 1, 2)]),
    ("gather_nibbles", {"type": "int4"}, [codes(np.uint8, 3, 5), ints(0, -1)]),
    (
        "grouped_heads",
        {"allowzero": 0},
        [np.broadcast_to(IMAGE[:, :2, None], (1, 2, 2, 5, 5)), ints(0, 4, -1, 5), IMAGE],
    ),
    ("if", {"then": "body of 1", "else": "body of 1"}, [np.array(True), IMAGE]),
    ("kv_append", {"overwrites": 1}, [IMAGE, IMAGE[:, :, :2], ints(4), ints(7)]),
    ("loop", {"body": "body of 3", "carried": 1}, [ints(3), np.array(True), IMAGE, normal(0)]),
    ("reduce_integers", {"op": "mul", "axes": (1,), "keepdims": 0}, [codes(np.int32, 2, 3)]),
    (
        "scan",
        {
            "body": "body of 2",
            "carried": 1,
            "input_axes": [1],
            "input_backwards": [1],
            "output_axes": [-1],
            "output_backwards": [0],
        },
        [normal(2), IMAGE, normal(0)],
    ),
    ("scatter_nd", {}, [normal(3, 4), ints(2, -3).reshape(2, 1), normal(2, 4)]),
    ("tensor_scatter", {"axis": 2, "circular": 1}, [IMAGE, IMAGE[:, :, :2], ints(4)]),
    ("tile", {}, [normal(1, 3), ints(2, 2)]),
    ("trilu", {"upper": 1}, [IMAGE, ints(1)]),
    ("byte_range", {}, [IMAGE]),
    ("concat", {"axis": 1}, [IMAGE, IMAGE]),
    (
        "convolution",
        WINDOW
        | {"kind": "float32", "weights": normal(2, 4, 2, 3)}
        | {"epilogue": "add b; add operand", "b": normal(6)},
        [IMAGE, normal(1)],
    ),
    ("convolution", WINDOW | {"kind": "depthwise", "weights": normal(1, 4, 1, 4)}, [IMAGE]),
    (
        "convolution",
        WINDOW | INTEGERS | {"output_type": "uint8", "epilogue": "mul scale; quantize s z", "s": 2.0, "z": 3},
        [codes(np.int8, 1, 4, 5, 5), None, np.array(3, np.int8), normal(3)],
    ),
    ("cumulative_sum", {"exclusive": 1, "reverse": 1}, [IMAGE, ints(-2)]),
    ("expand", {}, [normal(3, 1), ints(2, 1, 4)]),
    ("filter_gradient", WINDOW, [IMAGE, normal(1, 3, 5, 3)]),
    ("filter_gradient", WINDOW | {"groups": 4}, [IMAGE, normal(1, 4, 5, 3)]),
    ("flatten", {"axis": 2}, [IMAGE]),
    ("gather", {"axis": 2}, [IMAGE, ints(0, -1)]),
    ("identity", {}, [IMAGE]),
    ("integers", {"op": "div", "type": "int32"}, [ints(4, 5), ints(2)]),
    (
        "linear",
        BLOCKS | {"quantize_a": 1, "zero_points": codes(np.int8, 2, 3), "epilogue": "sub operand"},
        [normal(3, 32), normal(3)],
    ),
    ("linear", BLOCKS | {"only_matrix": 1, "transpose_a": 1, "epilogue": "gelu"}, [normal(32, 4)]),
    (
        "linear",
        BLOCKS | PAIRS | {"weights": codes(np.uint8, 1, 1, 3, 16).swapaxes(2, 3), "packed_axis": 2},
        [normal(32)],
    ),
    ("linear", BLOCKS | PAIRS | {"weights": codes(np.uint8, 1, 1, 32, 3), "packed_axis": 3}, [normal(3, 32)]),
    ("map", {"inputs": 2, "program": "add 0 1; select 2 1 0", "type": "uint8"}, [IMAGE, normal(5)]),
    ("matmul", {}, [IMAGE, normal(5, 2)]),
    ("moments", {}, [IMAGE, IMAGE]),
    ("normalize", {"axis": 2, "center": 1}, [IMAGE, normal(5), normal(5, 5)]),
    ("pack_codes", {"bits": 2}, [codes(np.uint8, 7)]),
    ("pack_pairs", {"transposed": 1}, [codes(np.int32, 2, 4, 3)]),
    ("pack_range", {}, [IMAGE]),
    ("pack_signs", {}, [normal(3, 8)]),
    ("pad", {}, [normal(2, 3), ints(1, 0, 0, 2), normal(), ints(1, 0)]),
    ("pad", {"mode": "reflect"}, [normal(2, 3), ints(1, -1, 5, 2), normal()]),
    ("pad", {"mode": "wrap"}, [normal(2, 3), ints(1, 4, -1, 2), normal()]),
    ("arg_extreme", {"axis": 1, "largest": 1, "last": 1, "keepdims": 0}, [normal(3, 20)]),
    ("compress", {"axis": 1}, [IMAGE, normal(4) > 0]),
    ("dft", {"onesided": 0}, [normal(3, 6, 2), ints(10), ints(1)]),
    ("grid_sample", {"mode": "cubic", "padding": "reflection"}, [IMAGE, normal(1, 3, 2, 2)]),
    ("non_max_suppression", {}, [normal(1, 5, 4), normal(1, 2, 5), ints(3), normal(), normal()]),
    ("non_zero", {}, [IMAGE > 0]),
    ("one_hot", {"axis": 0}, [ints(1, -2, 7), ints(3), normal(2)]),
    ("random_like", {"normal": 1, "scale": 0.0, "offset": 1.0}, [IMAGE]),
    (
        "recurrent",
        CELL | {"cell": "gru", "reset_bias": normal(2)},
        [normal(3, 2, 2), ints(3, 1), normal(1, 2, 2)],
    ),
    ("resize", {"mode": "cubic", "antialias": 1, "axes": (2, 3)}, [IMAGE, np.float32([0.5, 2])]),
    ("resize", {"policy": "not_larger", "coordinates": "align_corners"}, [IMAGE, None, ints(2, 8, 9, 9)]),
    ("reverse_sequence", {"time_first": 1}, [normal(3, 2), ints(2, 0)]),
    ("scatter_elements", {"reduction": "max"}, [normal(2, 3), ints(0, -1).reshape(2, 1), normal(2, 1)]),
    ("shuffle_pixels", {"block": 2, "depth_first": 1}, [IMAGE]),
    ("roi_align", {"bins": (2, 3), "half_pixel": 1}, [IMAGE, 3 * normal(2, 4), ints(0, 0)]),
    ("size", {}, [IMAGE]),
    ("stft", {"onesided": 1}, [normal(2, 20), ints(3), normal(6), ints(6)]),
    ("pool", WINDOW | {"average": 1, "count_padding": 1, "ceil": 1}, [IMAGE]),
    ("pool_max_gradient", WINDOW, [IMAGE, normal(1, 4, 5, 3)]),
    ("range", {}, [ints(1), ints(9), ints(2)]),
    ("reduce", {"kind": "mean", "axes": (0, 2), "keepdims": 0}, [IMAGE]),
    ("reshape", {"allowzero": 0}, [IMAGE, ints(0, -1, 5)]),
    ("rotate", {"width": 4, "by_channel": 1, "interleaved": 1}, [normal(3, 6), normal(4), normal(3, 4)]),
    ("shape", {"start": 1, "end": -1}, [IMAGE]),
    ("slice", {}, [IMAGE, ints(4), ints(0), ints(2), ints(-2)]),
    ("softmax", {"axis": 1}, [IMAGE]),
    ("softmax", {"axis": 1, "log": 1}, [IMAGE]),
    ("split", {"axis": 1}, [IMAGE, ints(4)]),
    ("spread", {"axis": 1, "block_size": 2}, [normal(3, 2), normal(3, 3)]),
    ("squeeze", {}, [IMAGE, ints(0)]),
    ("transpose", {"perm": (1, 0, 3, 2)}, [IMAGE]),
    (
        "transposed_convolution",
        WINDOW
        | {"kind": "float32", "weights": normal(1, 2, 4, 6), "output_padding": (0, 1), "filters": 3}
        | {"phases": 1, "first_0": (0, 0), "kernel_0": (2, 1), "before_0": (0, 0)}
        | {"epilogue": "add b", "b": normal(3)},
        [IMAGE],
    ),
    (
        "winograd",
        {"kind": "winograd", "weights": normal(1, 9, 4, 3), "tile": (6, 4, 1), "kernel": (3, 3)},
        [IMAGE],
    ),
    (
        "winograd",
        {
            "kind": "winograd",
            "weights": normal(1, 4, 4, 3),
            "tile": (8, 6, 0),
            "kernel": (4, 1),
            "before": (1, 1),
        }
        | {"epilogue": "abs; add @0; select @1 @0", "place": (2, 7)},
        [IMAGE],
    ),
    (
        "integer_convolution",
        WINDOW | {"groups": 2, "output_type": "int8", "table": codes(np.uint8, 256)},
        [codes(np.int8, 1, 4, 5, 5), *[None] * 5, codes(np.uint8, 6, 2, 2, 2), codes(np.uint8, 6)],
    ),
    (
        "integer_matmul",
        {"output_type": "int32"},
        [codes(np.int8, 2, 1, 3, 5), *[None] * 3, np.int32([1, 2]), None, codes(np.uint8, 3, 5, 2)],
    ),
    ("join_channels", {}, [IMAGE, IMAGE[:, :1]]),
    ("look_up", {"table": codes(np.int8, 256)}, [codes(np.uint8, 3, 70)]),
    (
        "pool",
        WINDOW | {"average": 1, "input_scale": 0.5, "output_zero": 3, "output_type": "int8", "place": (1, 6)},
        [codes(np.uint8, 1, 4, 5, 5)],
    ),
    ("transposed_linear", BLOCKS, [normal(2, 4, 3)]),
    ("unpack_codes", {"bits": 4}, [codes(np.uint8, 7)]),
    ("unpack_pairs", {"transposed": 1, "scale": 2.0}, [codes(np.int8, 2, 4, 3)]),
    ("unpack_signs", {}, [codes(np.uint8, 2, 3), normal(2)]),
    ("unsqueeze", {}, [IMAGE, ints(0, -1)]),
]
SETTINGS = sorted({name for _, settings, _ in SEEDS for name in settings})
WORDS = sorted(
    {x for _, settings, _ in SEEDS for x in settings.values() if isinstance(x, str)}
    | {"", "int64", "add 9 9"}
)


PACKING = {
    "kind",
    "weights",
    "block",
    "scales",
    "zero_points",
    "weight_zero",
    "packed_type",
    "packed_axis",
    "tile",
}


def body(engine, count):
    """It gives back its inputs. That of a loop has the iteration's number last, and ends after five."""
    plan = _native.Plan(engine, count)
    outputs = list(range(count))
    if count == 3:
        outputs = [
            plan.add_step(
                "integers", {"op": "less", "type": "bool"}, [0, plan.add_constant(ints(4))], 1, None
            ),
            2,
            0,
        ]
    plan.seal(outputs)
    return plan


def run(target, kind, settings, inputs, outputs=1):
    engine = _native.Engine(target, 2)
    plan = _native.Plan(engine, len(inputs))
    settings = {
        name: body(engine, int(x[-1])) if isinstance(x, str) and x.startswith("body of") else x
        for name, x in settings.items()
    }
    if "weights" in settings:
        packing = {name: settings.pop(name) for name in PACKING & settings.keys()}
        settings["weights"] = _native.PackedWeights(engine, packing)
    if kind == "transposed_convolution":
        settings["weights_0"] = settings.pop("weights", None)
    if kind == "grouped_gemm":
        settings |= dict.fromkeys(("weights_0", "weights_1"), settings.pop("weights", None))
    if kind == "recurrent":
        settings |= dict.fromkeys(("input_weights", "state_weights"), settings.pop("weights", None))
    numbers, outputs = (
        [-1 if x is None else i for i, x in enumerate(inputs)],
        outputs + ("carried" in settings),
    )
    first = plan.add_step(kind, settings, numbers, outputs, None)
    plan.seal(range(first, first + outputs))
    return plan.run(inputs)


def spoiled(chance, value):
    array = np.asarray(0 if value is None or isinstance(value, str) else value)
    match chance.randrange(7):
        case 0:
            return chance.choice(
                [None, object(), [[1], 2], chance.choice(WORDS), np.array(["a"]), np.ones([1] * 9)]
            )
        case 1:
            return np.array(chance.choice(NUMBERS))
        case 2:
            return array.astype(np.float64).astype(chance.choice(DTYPES))
        case 3 if array.ndim:
            shape = list(array.shape)
            shape[chance.randrange(array.ndim)] = chance.choice([0, 1, 2, 3, 17, 70])
            return np.resize(array, shape)
        case 4 if array.dtype == np.int64 and array.size:
            array = array.copy()
            array.flat[chance.randrange(array.size)] = chance.choice(NUMBERS)
            return array
        case 5:
            return chance.choice(
                [
                    array.T,
                    np.flip(array),
                    array[None],
                    array.reshape(-1),
                    np.broadcast_to(array, (2, *array.shape)),
                ]
            )
    return np.ones([chance.randrange(4) for _ in range(chance.randrange(5))], chance.choice(DTYPES))


def test_every_kind_of_step_has_a_seed():
    assert {kind for kind, _, _ in SEEDS} == set(_native.step_kinds())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", _native.targets())
@pytest.mark.parametrize(("kind", "settings", "inputs"), SEEDS, ids=[seed[0] for seed in SEEDS])
def test_spoiled_arguments(target, kind, settings, inputs):
    before = run(target, kind, settings, inputs)[0]
    chance = random.Random(kind + target)
    for _ in range(300):
        changed, operands = dict(settings), [*inputs]
        for _ in range(chance.randint(1, 2)):
            if chance.random() < 0.5:
                name = chance.choice([*settings, chance.choice(SETTINGS)])
                changed[name] = spoiled(chance, settings.get(name))
            else:
                i = chance.randrange(len(inputs))
                operands[i] = spoiled(chance, inputs[i])
        with contextlib.suppress(ValueError, MemoryError, RuntimeError):
            run(target, kind, changed, operands, chance.choice([1, 1, 1, 2, 3]))
    np.testing.assert_array_equal(run(target, kind, settings, inputs)[0], before)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda plan: plan.run([IMAGE]),
        lambda plan: plan.seal([1]),
        lambda plan: plan.seal([-1]),
        lambda plan: plan.add_step(None, {}, [0], 1, None),
        lambda plan: plan.add_step("identity", {}, [5], 1, None),
        lambda plan: plan.add_step("identity", {}, [0], 0, None),
        lambda plan: (plan.seal([0]), plan.run([])),
        lambda plan: (plan.seal([0]), plan.add_constant(IMAGE)),
        lambda plan: (plan.seal([plan.add_step(None, {}, [0], 2, lambda xs: xs)]), plan.run([IMAGE])),
        lambda plan: _native.Plan(_native.Engine("mmx", 1), 1),
        lambda plan: _native.Plan(_native.Engine("scalar", 0), 1),
        lambda plan: _native.Plan(_native.Engine("scalar", 1), -1),
    ],
)
def test_a_misused_plan_raises(misuse):
    with pytest.raises(_native.Unsupported):
        misuse(_native.Plan(_native.Engine("scalar", 1), 1))


def test_misaligned_and_byte_swapped_arrays():
    x = np.frombuffer(b"\0" + IMAGE.tobytes(), np.float32, offset=1)
    np.testing.assert_array_equal(run("scalar", "map", {"inputs": 1}, [x])[0], IMAGE.reshape(-1))
    with pytest.raises(_native.Unsupported):
        run("scalar", "map", {"inputs": 1}, [IMAGE.astype(">f4")])


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("nothing", {}, "no step of kind nothing"),
        ("softmax", {"axes": 1}, "does not read the setting axes"),
        ("softmax", {"axes": None}, "does not read the setting axes"),
        ("softmax", {"axis": "last"}, "axis is missing, or of another type"),
        ("integers", {"op": "plus", "type": "int64"}, "no operation named plus"),
        ("linear", BLOCKS | {"epilogue": "clip low", "low": 0}, "wrong arguments in the epilogue"),
        ("linear", BLOCKS | {"epilogue": "add bias"}, "bias is missing"),
        ("linear", BLOCKS | {"bais": normal(3)}, "does not read the setting bais"),
    ],
)
def test_a_mistake_in_a_setting_is_no_reason_to_fall_back(kind, settings, message):
    with pytest.raises(RuntimeError, match=message):
        run("scalar", kind, settings, [IMAGE])
