import numpy as np
import onnxruntime

from tests.ops.cases import normal, table
from tests.ops.contrib.oracle import check, check_error, halved, int32, ms
from tests.runtime.plans import python_steps

# Two layouts of four blocks by four, the first of them padded.
ROWS = int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
COLUMNS = int32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])
TABLES = np.cos(normal(64, 8)), np.sin(normal(64, 8))


def sparse(tokens, lengths, *tables, packed=False, rows=64, **attributes):
    batch = len(lengths)
    qkv = [normal(batch, tokens, 16 * heads, seed=i) for i, heads in enumerate((4, 2, 2))]
    qkv = [np.concatenate(qkv, -1), None, None] if packed else qkv
    is_past = np.arange(rows)[:, None] < np.reshape(lengths, (-1, 1, 1, 1)) - tokens
    past = [normal(batch, 2, rows, 16, seed=i) * is_past for i in range(2)]
    inputs = *qkv, *past, ROWS, COLUMNS, int32(max(lengths)), int32(lengths), *tables
    return ms(
        "SparseAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, sparse_block_size=16, **attributes
    )


def in_place(case):
    """ONNX Runtime wants each present cache in the memory of its past."""
    model, feed = case.model()
    session = onnxruntime.InferenceSession(model.SerializeToString())
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feed.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@table(
    sparse(60, [60, 60], scale=0.4),
    sparse(1, [50, 50], *TABLES, do_rotary=1),
    sparse(40, [40], *TABLES, do_rotary=1, rotary_interleaved=1, packed=True),
    halved(sparse(1, [64])),
)
def test_matches_onnxruntime(case):
    check(case, in_place(case))
    assert python_steps(*case.model()) == []


def test_each_sequence_of_a_ragged_batch_is_as_it_would_be_alone():
    """In one run, ONNX Runtime gets only the longest right."""
    case, parts = sparse(1, [50, 35]), []
    for b, length in enumerate((50, 35)):
        alone = sparse(1, [length])
        alone.inputs[:5] = (x[b : b + 1] for x in case.inputs[:5])
        parts.append(in_place(alone))
    check(case, [np.concatenate(x) for x in zip(*parts, strict=True)])


def test_a_sequence_past_the_layout_is_refused():
    check_error(sparse(1, [65], rows=80), "more than the block mask covers")
