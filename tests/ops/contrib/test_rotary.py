import numpy as np

from tests.ops.cases import ints, normal, table
from tests.ops.contrib.oracle import check, check_error, errors, halved, ms
from tests.runtime.plans import python_steps

X, HEADS = normal(2, 3, 16), normal(2, 2, 3, 16)
PLACES = ints([0, 3, 1], [9, 2, 2])
STREAMS = np.stack([PLACES, PLACES + 2, 11 - PLACES])


def rotary(x, places, pairs, op_type="RotaryEmbedding", **attributes):
    return ms(op_type, x, places, np.cos(normal(12, pairs)), np.sin(normal(12, pairs)), **attributes)


def multimodal(x, pairs, section, **attributes):
    return rotary(x, STREAMS, pairs, "MRotaryEmbedding", mrope_section=section, **attributes)


CASES = (
    rotary(X, PLACES, 4),
    rotary(X, ints(4), 2, num_heads=2, rotary_embedding_dim=4, interleaved=1),
    rotary(HEADS, np.int64(4), 8),
    rotary(HEADS, PLACES, 8, num_heads=2, rotary_embedding_dim=6),
    rotary(X, PLACES, 4, num_heads=2, scale=2.0, is_packed_batching=1),
    multimodal(HEADS, 8, [2, 3, 3]),
    multimodal(HEADS, 8, [5, 2, 1], mrope_layout=1, interleaved=1),
    multimodal(HEADS, 8, [0, 4, 4], mrope_layout=1, is_packed_batching=1),
    multimodal(X, 4, [2, 0, 2], num_heads=1, rotary_embedding_dim=8, scale=1.5),
)


@table(*CASES, *map(halved, CASES))
def test_matches_onnxruntime(case):
    check(case)
    assert python_steps(*case.model()) == []


@errors(
    (rotary(X[0], PLACES, 4), "the rank of the input is 2"),
    (rotary(X, PLACES, 4, num_heads=2, rotary_embedding_dim=3), "an even number"),
    (rotary(X, PLACES + 3, 4), "index 12 is out of range"),
    (multimodal(HEADS, 8, [4, 4]), "expected three sizes"),
    (multimodal(HEADS, 8, [2, 2, 2], num_heads=2, rotary_embedding_dim=16), "6 pairs, but 16 channels"),
)
def test_bad_input(case, message):
    check_error(case, message)
