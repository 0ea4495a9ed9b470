import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import floats, ints, normal
from tests.texts import assert_agrees_with_onnxruntime, parsed

LOOP = """g(int64 n, bool go, float[3] x) => (float[3] last, float[?, 3] all) {
    twice = Add(x, x)
    last, all = Loop(%s, x) <body = b(int64 i, bool c, float[3] v) => (bool more, float[3] w, float[3] s) {
        two = Constant<value = int64 {2}>()
        more = Less(i, two)
        w = If(more) <then_branch = t() => (float[3] a) { a = Add(v, twice) },
                      else_branch = e() => (float[3] b) { b = Mul(v, x) }>
        s = Neg(w)
    }>
}"""


@pytest.mark.parametrize(("trips", "go"), [(0, True), (2, True), (9, True), (9, False)])
@pytest.mark.parametrize("limits", ["n, go", '"", go'])
def test_loop_reads_values_from_two_scopes_out(limits, trips, go):
    assert_agrees_with_onnxruntime(parsed(LOOP % limits), n=np.array(trips), go=np.array(go), x=normal(3))


def test_loop_without_a_condition_ignores_the_one_of_its_body():
    assert sonnx_q.run_model(parsed(LOOP % 'n, ""'), [5, True, normal(3)])["all"].shape == (5, 3)


def test_a_carried_value_may_grow():
    model = parsed("""g(int64 n, bool go, float[1] x) => (int64[1] y) {
        y0 = Shape(x)
        all, y = Loop(n, go, x, y0)
        <body = b(int64 i, bool c, float[1] v, int64[1] s) => (bool d, float[1] w, int64[1] t) {
            d = Identity(c)  w = Concat<axis = 0>(v, v)  t = Shape(w)
        }>
    }""")
    assert sonnx_q.run_model(model, [3, True, normal(1)])["y"].tolist() == [8]


def test_the_branch_not_taken_may_be_one_that_cannot_run():
    model = parsed("""g(bool c, float[2, 3] x) => (float[2, 3] y) {
        y = If(c) <then_branch = t() => (a) { k = Constant<value = int64[1] {1}>()  a = Squeeze(x, k) },
                   else_branch = e() => (b) { b = Neg(x) }>
    }""")
    rep = sonnx_q.prepare(model)
    np.testing.assert_array_equal(rep.run([False, normal(2, 3)])["y"], -normal(2, 3))
    with pytest.raises(sonnx_q.SonnxError, match="Squeeze"):
        rep.run([True, normal(2, 3)])


def test_scan_with_axes_and_directions():
    model = parsed("""g(float[2] s, float[2, 4] x) => (float[2] last, float[2, 4] all) {
        last, all = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
                                scan_output_axes = [1], scan_output_directions = [1],
            body = b(float[2] t, float[2] item) => (float[2] u, float[2] v)
            { u = Add(t, item)  v = Mul(u, s) }>
    }""")
    assert_agrees_with_onnxruntime(model, s=normal(2), x=normal(2, 4))


@pytest.mark.parametrize("lengths", ["n", '""'])
def test_scan_8_has_a_batch_and_lengths(lengths):
    text = """g(int64[2] n, float[2, 3] s, float[2, 4, 3] x) => (float[2, 3] last, float[2, 4, 3] all) {
        last, all = Scan(%s, s, x) <num_scan_inputs = 1, directions = [1],
            body = b(float[3] t, float[3] item) => (float[3] u, float[3] v) { u = Add(t, item)  v = Neg(u) }>
    }"""
    assert_agrees_with_onnxruntime(parsed(text % lengths, 8), n=ints(4, 2), s=normal(2, 3), x=normal(2, 4, 3))


SEQUENCES = """g(float[5, 2] x, int64 at) => (seq(float[?, 2]) mapped, float[?, 2] joined) {
    two = Constant<value = int64 {2}>()
    parts = SplitToSequence(x, two)
    item = SequenceAt(parts, at)
    longer = SequenceInsert(parts, x, at)
    shorter = SequenceErase(longer)
    mapped = SequenceMap(shorter) <body = b(float[?, 2] p) => (float[?, 2] q)
                                   { q = Concat<axis = 0>(p, item) }>
    joined = ConcatFromSequence<axis = 0>(parts)
}"""


@pytest.mark.parametrize("at", [-3, -1, 0, 2])
def test_sequences(at):
    assert_agrees_with_onnxruntime(parsed(SEQUENCES), x=normal(5, 2), at=np.array(at))


@pytest.mark.parametrize("at", [-4, 3])
def test_a_position_outside_a_sequence_is_refused(at):
    with pytest.raises(sonnx_q.InputError, match=f"position {at} is out of range"):
        sonnx_q.run_model(parsed(SEQUENCES), [normal(5, 2), at])


def test_an_empty_optional_has_nothing_to_get():
    rep = sonnx_q.prepare(parsed("g(optional(float[1]) x) => (float[1] y) { y = OptionalGetElement(x) }"))
    assert rep.run([floats(2)])["y"].tolist() == [2]
    with pytest.raises(sonnx_q.InputError, match="empty"):
        rep.run([None])
