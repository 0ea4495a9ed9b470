import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sonnx_q
from tests.ops.cases import ints, normal
from tests.runtime.plans import check, graph


@st.composite
def chains(draw):
    """Random moves, so that each step meets strides of every kind."""
    x = (
        np.arange(360)
        .reshape(3, 4, 5, 6)
        .astype(draw(st.sampled_from([np.float32, np.int64, np.int8, np.float16])))
    )
    lines, weights, now = [], {}, x

    def add(result, op, *constants, attributes=""):
        names = [f"c{len(weights) + i}" for i in range(len(constants))]
        weights.update(zip(names, (ints(*c) for c in constants), strict=True))
        inputs = [f"v{len(lines)}"] * (2 if op == "Concat" else 1) + names
        lines.append(f"v{len(lines) + 1} = {op} {attributes} ({', '.join(inputs)})")
        return result

    for kind in draw(st.lists(st.integers(0, 6), min_size=1, max_size=5)):
        axis = draw(st.integers(0, now.ndim - 1))
        size, before = now.shape[axis], (slice(None),) * axis
        if kind == 0:
            order = draw(st.permutations(range(now.ndim)))
            now = add(now.transpose(order), "Transpose", attributes=f"<perm = {list(order)}>")
        elif kind == 1:
            start, end = draw(st.integers(-size, size)), draw(st.integers(-9, 9))
            step = draw(st.sampled_from([1, 2, -1, -3]))
            now = add(now[(*before, slice(start, end, step))], "Slice", [start], [end], [axis], [step])
        elif kind == 2 and now.size:
            now = add(now.reshape(size, -1), "Reshape", [size, -1])
        elif kind == 3 and now.ndim < 6:
            now = add(np.broadcast_to(now, (2, *now.shape)), "Expand", [2, *now.shape])
        elif kind == 4 and size:
            indices = draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=3))
            now = add(now.take(indices, axis), "Gather", indices, attributes=f"<axis = {axis}>")
        elif kind == 5:
            now = add(np.pad(now, (1, 0)), "Pad", [1] * now.ndim + [0] * now.ndim)
        else:
            now = add(np.concatenate([now, now], axis), "Concat", attributes=f"<axis = {axis}>")
    return "\n".join([*lines, f"y = Identity(v{len(lines)})"]), x, weights, now


@settings(max_examples=150)
@given(chains())
def test_chains_of_moves_match_numpy(chain):
    text, x, weights, expected = chain
    rep = check(text, {"v0": x}, weights, dynamic=True)
    np.testing.assert_array_equal(rep.run([np.asfortranarray(x)])[0], expected)


def test_a_shape_made_of_the_inputs_own_sizes_is_not_computed():
    text = """
        s = Shape <end = 2> (x)
        t = Concat <axis = 0> (s, rest)
        y = Reshape(x, t)
    """
    feed = {"x": normal(2, 3, 8)}
    assert len(check(text, feed, {"rest": ints(2, 4)}, dynamic=True).profile(feed)) == 1


def test_sizes_that_share_a_name_in_the_file_may_differ():
    feed = {"x": normal(2, 6), "other": normal(3, 1)}
    model = graph(
        "s = Shape <end = 1> (other) \n t = Concat <axis = 0> (s, rest) \n y = Reshape(x, t)",
        feed,
        {"rest": ints(-1)},
    )
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    assert sonnx_q.run_model(model, feed)[0].shape == (3, 4)


@pytest.mark.parametrize("bounds", [(2, 11, 3), (5, -4, -2), (3, 3, 1), (3, 9, -1)])
def test_range(bounds):
    check("y = Range(a, b, c)", dict(zip("abc", map(np.array, bounds), strict=True)), None, ["range"])


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_every_transposition(dtype, order):
    x = (normal(2, 19, 9, 70) * 40).astype(dtype)
    check(f"y = Transpose <perm = {list(order)}> (x)", {"x": x})
    check(
        f"t = Transpose <perm = {list(order)}> (x) \n y = Add(z, t)",
        {"x": normal(*x.shape), "z": normal(*x.transpose(order).shape)},
    )


def test_large_copies_are_shared_among_threads():
    feed = {"a": normal(3, 500, 64), "b": normal(3, 1, 64)}
    check(
        "c = Concat <axis = 1> (a, b) \n y, z = Split <axis = 2, num_outputs = 2> (c)",
        feed,
        outputs=("c", "y", "z"),
    )


def test_more_axes_than_native_steps_take():
    check("y = Relu(x)", {"x": normal(*[1] * 8, 3)}, None, ["python"])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [(0, 1, 2, 1, 0, 3), (2, 9, -1, 0, 11, 7), (0, -1, 1, 0, 2, -2)])
def test_every_mode_of_pad(mode, pads):
    text = f'y = Pad <mode = "{mode}"> (x, p, v)'
    check(text, {"x": normal(5, 3, 1).T, "p": ints(*pads)}, {"v": np.float32(7)}, ["pad"])


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_pad_stays_in_bytes(mode):
    text = f"""
        a = DequantizeLinear (x, s, z)
        b = Pad <mode = "{mode}"> (a, p)
        y = QuantizeLinear (b, s, z)
    """
    constants = {"s": np.float32(0.1), "z": np.uint8(9), "p": ints(1, 2, 0, 1)}
    check(text, {"x": np.arange(12, dtype=np.uint8).reshape(3, 4)}, constants, ["pad"])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space(mode):
    for x in normal(2, 12, 3, 5), normal(2, 3, 5, 12).transpose(0, 3, 1, 2):
        check(f'y = DepthToSpace <blocksize = 2, mode = "{mode}"> (x)', {"x": x}, None, ["shuffle_pixels"])
    check("y = SpaceToDepth <blocksize = 3> (x)", {"x": normal(2, 2, 6, 9)}, None, ["shuffle_pixels"])


def test_size_and_a_range_of_floats():
    text = """
        n = Size (x)
        end = Cast <to = 1> (n)
        y = Range (start, end, step)
    """
    check(text, {"x": normal(2, 5)}, {"start": np.float32(-1), "step": np.float32(0.7)}, dynamic=True)
