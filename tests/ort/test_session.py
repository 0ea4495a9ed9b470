"""Each program runs on ONNX Runtime and on sonnx_q.ort, and must see the same."""

import pickle
import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as state

import sonnx_q
from sonnx_q import ort
from sonnx_q.ops import random
from tests.tools_support import normal, parsed

TEXT = """g (float[n, 2] x, int64[?] i, float[2] w) => (float[?, ?] y, float z, seq(float[n, 2]) s) {
    a = Add(x, w)  y = Gather(a, i)  z = ReduceSum<keepdims = 0>(y)  s = SequenceConstruct(a, x) }"""
FEED = {"x": np.float32([[1, 2], [3, 4], [5, 6]]), "i": np.array([2, 0])}


def contents(text=TEXT, **weights):
    model = parsed(text, **weights or ({"w": np.float32([10, 20])} if text is TEXT else {}))
    model.producer_name, model.doc_string, model.domain, model.graph.doc_string = "me", "doc", "d", "inner"
    helper.set_model_props(model, {"character": "a\nb"})
    return model.SerializeToString()


def on_both(program):
    expected, found = program(onnxruntime), program(ort)
    np.testing.assert_equal(found, expected)
    return found


def described(session):
    groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(x.name, x.type, x.shape) for x in group] for group in groups]


def test_inputs_outputs_and_metadata():
    def program(runtime):
        session = runtime.InferenceSession(contents(), providers=["CPUExecutionProvider"])
        meta = session.get_modelmeta()
        facts = {name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"}
        return described(session), facts, session.get_providers(), session.get_provider_options()

    assert on_both(program)[0][1][0] == ("y", "tensor(float)", [None, 2])


def test_maps_and_strings():
    node = helper.make_node("ZipMap", ["p"], ["m"], domain="ai.onnx.ml", classlabels_strings=["a", "b"])
    floats = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(onnx.TensorProto.STRING, floats))
    model = parsed("g (float[n, 2] p, string[1] t) => (string[1] u) { u = Identity(t) }")
    model.graph.node.append(node)
    model.graph.output.append(helper.make_value_info("m", maps))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))

    def program(runtime):
        session = runtime.InferenceSession(model.SerializeToString())
        return described(session), session.run(None, {"p": np.float32([[0.25, 0.75]]), "t": np.array(["é"])})

    on_both(program)


@pytest.mark.parametrize("names", [None, [], ["z"], ["z", "y", "z"], ("y", "z", "s")])
@pytest.mark.parametrize("more", [{}, {"w": np.float32([0, 1])}, {"x": FEED["x"].tolist()}])
def test_run(names, more):
    assert type(on_both(lambda runtime: runtime.InferenceSession(contents()).run(names, FEED | more))) is list


def test_a_path_and_a_subclass(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(contents())

    def program(runtime):
        class Session(runtime.InferenceSession):
            def __init__(self, model_path, **kwargs):
                super().__init__(model_path, **kwargs)

        session = Session(path, providers=[("CPUExecutionProvider", {})], disabled_optimizers=["X"])
        session.set_providers(session._providers)
        return session._model_path, session._provider_options, session.run(None, FEED)

    on_both(program)


def test_every_option_is_there_with_its_default():
    for kind in "SessionOptions", "RunOptions":
        theirs, ours = getattr(onnxruntime, kind)(), getattr(ort, kind)()
        for name in dir(theirs):
            if name[0] != "_" and not callable(value := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(value, "value", value), name
        with pytest.raises(AttributeError, match="intra_op_threads"):
            ours.intra_op_threads = 1
    for kind in "GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder":
        assert getattr(ort, kind).__members__ == {
            name: int(x) for name, x in getattr(onnxruntime, kind).__members__.items()
        }


@pytest.mark.parametrize("is_external", [False, True])
def test_initializers_of_the_options_and_data_beside_bytes(tmp_path, is_external):
    model = parsed("g (float[n, 64] x) => (float[n, 64] y) { p = MatMul(x, w)  y = MatMul(p, v) }")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.eye(64, dtype="f") * 2, n) for n in "wv")
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=is_external, location="data")
    given, x = np.eye(64, dtype=np.float32) * 3, normal(2, 64)

    def program(runtime):
        options, value = runtime.SessionOptions(), runtime.OrtValue.ortvalue_from_numpy(given)
        options.add_free_dimension_override_by_name("n", 2)
        if is_external:
            options.add_session_config_entry(ort.options.DATA_FOLDER, str(tmp_path))
            options.add_external_initializers(["w"], [value])
        else:
            options.add_initializer("w", value)
        session = runtime.InferenceSession(path.read_bytes() if is_external else path, options)
        return described(session), session.run(None, {"x": x})

    np.testing.assert_array_equal(on_both(program)[1][0], x * 3 * 2)


@pytest.mark.parametrize(("name", "cause"), [("w", "FLOAT .2., not FLOAT .3."), ("q", "no initializer 'q'")])
def test_an_initializer_that_does_not_fit(name, cause):
    (options := ort.SessionOptions()).add_initializer(name, ort.OrtValue.ortvalue_from_numpy(normal(3)))
    with pytest.raises(state.InvalidArgument, match=cause):
        ort.InferenceSession(contents(), options)


def test_what_would_change_results_is_refused_and_the_rest_accepted(tmp_path):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(state.NotImplemented, match="set_denormal_as_zero"):
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(state.Fail, match="libops"):
        options.register_custom_ops_library("libops.so")
    options.optimized_model_filepath, options.enable_profiling = str(tmp_path / "copy.onnx"), True
    with pytest.warns(UserWarning, match=r"CUDA|enable_profiling") as said:
        session = ort.InferenceSession(contents(), options, ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert len(said) == 2
    copy = onnxruntime.InferenceSession(options.optimized_model_filepath)
    np.testing.assert_equal(session.run(None, FEED), copy.run(None, FEED))


def terminated(runtime):
    (options := runtime.RunOptions()).terminate = True
    runtime.InferenceSession(contents()).run(None, FEED, options)


def running(names=None, **changes):
    feed = {name: x for name, x in (FEED | changes).items() if x is not None}
    return lambda runtime: runtime.InferenceSession(contents()).run(names, feed)


def loading(nodes):
    return lambda runtime: runtime.InferenceSession(contents(f"g (float[n] x) => (float[n] y) {{ {nodes} }}"))


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda runtime: runtime.InferenceSession("nowhere.onnx"), "nowhere.onnx"),
        (lambda runtime: runtime.InferenceSession(b"abcdef"), "not an ONNX model"),
        (lambda runtime: runtime.InferenceSession(b""), "no graph"),
        (lambda runtime: runtime.InferenceSession(3), "int"),
        (lambda runtime: runtime.InferenceSession(contents(), providers=3), "providers"),
        (lambda runtime: runtime.OrtValue.ortvalue_from_numpy(normal(2), "cuda"), "cuda"),
        (lambda runtime: runtime.SessionOptions().get_session_config_entry("a"), "'a'"),
        (loading("y = own.Foo(x)"), "Foo"),
        (loading("y = Foo(x)"), "Foo"),
        (loading("y = Add(x, q)"), "'q'"),
        (running(i=None), "'i' is missing"),
        (running(q=normal(1)), "'q'"),
        (running(x=np.full((1, 2), 0.1)), "float64"),
        (running(x=normal(2, 3)), "shape"),
        (running(i=np.array([9])), "Gather"),
        (running(["a"]), "no output 'a'"),
        (terminated, "terminate"),
    ],
)
def test_errors_are_caught_as_onnx_runtimes(program, cause):
    with pytest.raises(Exception, match=r".") as theirs:
        program(onnxruntime)
    with pytest.raises(theirs.type, match=cause) as ours:
        program(ort)
    assert isinstance(pickle.loads(pickle.dumps(ours.value)), theirs.type)
    assert isinstance(ours.value, sonnx_q.SonnxError | TypeError)


def test_ort_values_share_memory():
    def program(runtime):
        value = runtime.OrtValue.ortvalue_from_numpy(x := FEED["x"].copy())
        value.update_inplace(2 * x)
        index = runtime.OrtValue.ortvalue_from_shape_and_type([1], onnx.TensorProto.INT64)
        index.update_inplace(np.array([1]))
        session = runtime.InferenceSession(contents())
        results = session.run_with_ort_values(None, {"x": value, "i": index})
        facts = [(y.data_type(), y.is_tensor(), y.is_tensor_sequence(), y.has_value()) for y in results]
        y = results[0]
        facts += [y.shape(), y.element_type(), y.device_name(), y.tensor_size_in_bytes(), np.from_dlpack(y)]
        return x, value.data_ptr() == x.ctypes.data, facts, session.run(["z"], {"x": value, "i": index})

    on_both(program)


def test_io_binding():
    def program(runtime):
        session, x, y = runtime.InferenceSession(contents()), FEED["x"].copy(), np.zeros((2, 2), np.float32)
        binding, seen = runtime.IOBinding(session), []
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("i", FEED["i"])
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        for _ in range(2):
            session.run_with_iobinding(binding)
            seen.append((y.copy(), binding.copy_outputs_to_cpu(), binding.get_outputs()[0].numpy().copy()))
            x += 1
        binding.bind_ortvalue_output("y", runtime.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32))
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
        with pytest.raises(RuntimeError, match="q"):
            binding.bind_cpu_input("q", x)
        binding.clear_binding_outputs()
        with pytest.raises(RuntimeError, match="output"):
            session.run_with_iobinding(binding)
        return seen

    on_both(program)


def test_run_async():
    session, told = ort.InferenceSession(contents()), queue.Queue()
    session.run_async(["z"], FEED, lambda *given: told.put(given), "mine")
    assert told.get(timeout=60) == ([5 + 6 + 1 + 2 + 60], "mine", "")
    session.run_async(["z"], {}, lambda *given: told.put(given), None)
    assert "missing" in told.get(timeout=60)[2]


def test_a_seed_repeats_the_runs_and_not_each_run(monkeypatch):
    monkeypatch.setattr(random, "_process_seeds", [])

    def draws(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(contents("g (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }"))
        return [session.run(None, {"x": normal(8)})[0].tobytes() for _ in range(2)]

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 4


def test_a_rep_describes_itself():
    rep = sonnx_q.prepare(contents())
    assert rep.inputs == (
        ("x", "tensor(float)", np.float32, ("n", 2)),
        ("i", "tensor(int64)", np.int64, (None,)),
    )
    assert [y[1:] for y in rep.outputs] == [
        ("tensor(float)", np.float32, (None, 2)),
        ("tensor(float)", np.float32, ()),
        ("seq(tensor(float))", None, None),
    ]
    assert (rep.metadata.properties, rep.metadata.opsets[""]) == ({"character": "a\nb"}, 21)


def test_the_ort_format_is_refused(tmp_path):
    with pytest.raises(ort.errors.NotImplemented, match="ORT format"):
        ort.InferenceSession(tmp_path / "model.ort")


def test_a_callback_hears_of_any_failure():
    model, heard = parsed("g (float x) => (float y) { y = Neg(x) }"), queue.Queue()
    ort.InferenceSession(model.SerializeToString()).run_async(None, [1], lambda *told: heard.put(told), None)
    results, _, message = heard.get(timeout=60)
    assert (results, bool(message)) == ([], True)
