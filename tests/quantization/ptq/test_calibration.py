import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.helper import make_node

import sonnx_q
from sonnx_q import InputError, UnsupportedError
from tests.networks import error_of, mlp, network, normal, tokens


def test_memory_does_not_grow_with_the_number_of_feeds():
    def peak(count):
        tracemalloc.start()
        sonnx_q.quantize(mlp(), "int8", ({"x": normal(i, 256, 64)} for i in range(count)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(120) - peak(24) < 96 * 256 * 64 * 4 / 10


def test_a_loader_may_reuse_its_buffer():
    feeds = [{"x": normal(i, 8, 64)} for i in range(3)]

    def reusing(buffer):
        for feed in feeds:
            buffer[:] = feed["x"]
            yield [buffer]

    assert sonnx_q.quantize(mlp(), "int8", reusing(normal(0, 8, 64))) == sonnx_q.quantize(
        mlp(), "int8", feeds
    )


def test_threads_give_the_same_model():
    feeds = tokens(0, 80, rows=0)  # more chunks than are sent out at once, and one feed is empty
    with ThreadPoolExecutor(2) as pool:
        assert sonnx_q.quantize(mlp(), "int8", feeds, executor=pool) == sonnx_q.quantize(mlp(), "int8", feeds)


def test_a_dask_cluster_gives_the_same_model():
    from distributed import Client, LocalCluster, get_task_stream

    feeds = tokens(0, 20)
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        with get_task_stream() as tasks:
            spread = sonnx_q.quantize(mlp(), "int8", feeds, executor=client.get_executor())
        assert tasks.data
    assert spread == sonnx_q.quantize(mlp(), "int8", feeds)


def test_progress_is_shown_when_asked_for(capsys):
    sonnx_q.quantize(mlp(), "int8", tokens(0, 1))
    assert capsys.readouterr() == ("", "")
    sonnx_q.quantize(mlp(), "int8", tokens(0, 1), progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "calibration is empty; expected feeds for 'x'"),
        ([[[1, 1]], [[np.nan, 1]]], "input 'x' holds NaN in calibration feed 1"),
        ([[[-1, 1]]], "tensor 'root' NaN or infinite"),
        ([np.zeros((0, 2))], "tensor 'root' is empty"),
        ([[[1, 1, 1]]], r"feed 0 of calibration: input 'x' has shape \[1, 3\]"),
    ],
)
def test_bad_data_is_named(rows, message, scheme):
    nodes = [make_node("Sqrt", ["x"], ["root"]), make_node("MatMul", ["root", "w"], ["y"])]
    model = network(nodes, normal(0, 1, 2), {"w": normal(0, 2, 2)})
    with pytest.raises(InputError, match=message):
        sonnx_q.quantize(model, scheme, [{"x": np.array(x, np.float32)} for x in rows])


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("int3", {}, "unknown number format 'int3'"),
        ("int8", {}, "int8 activations need `calibration`"),
        ("nvfp4", {"activations": True}, "nvfp4 activations need `calibration`"),
        ("int4", {"algorithm": "gptq"}, "gptq needs `calibration`"),
        ("int4", {"algorithm": "magic"}, "unknown algorithm 'magic'"),
        ("int4", {"algorithm": "rtn+gptq"}, "choose one"),
        ("int4", {"algorithm": "mse", "calibration": tokens(0)}, "there are none"),
        ("int4", {"calibration": "data.npz"}, "no file or folder data.npz"),
        ("int4", {"max_error": 0.1}, "max_error needs `calibration`"),
        ("int4", {"max_error": -1}, "max_error is -1"),
        ("int4", {"max_size": "92MB"}, "max_size is '92MB'"),
        ("int4", {"max_size": 4000}, "the smallest file has 6,"),
        ("int4", {"max_size": 9000, "max_error": 1e-4, "calibration": tokens(0)}, "within max_size"),
        ("int4", {"effort": "utmost"}, "unknown effort 'utmost'"),
        ("int4", {"effort": "thorough"}, "needs `calibration`"),
        ("int4", {"output": 3}, "output is a int"),
        ("int4", {"output": "no/such/folder/model.onnx"}, "folder"),
        ("int4", {"block_size": 0}, "block_size is 0"),
        ("fp8", {"block_size": 32, "activations": False}, "takes no block_size"),
        ("int4", {"exclude": ["typo"]}, "'typo' matches no layer"),
        ("int4", {"exclude": "MatMul"}, "no layer is left"),
        ("int4", {"executor": 4}, "concurrent.futures.Executor"),
        ("int4", {"target": "tflite"}, "unknown target"),
        ("nvfp4", {"target": "onnxruntime"}, "onnxruntime cannot run nvfp4"),
        ("int4", {"target": "tensorrt", "block_size": 32}, r"blocks of \[64, 128\]"),
        ("int4", {"target": "tensorrt", "activations": True}, "for weights only"),
    ],
)
def test_bad_requests_say_what_is_wrong(scheme, options, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        sonnx_q.quantize(mlp(), scheme, **options)


def test_bad_models_say_what_is_wrong():
    with pytest.raises(InputError, match="quantized already"):
        sonnx_q.quantize(sonnx_q.quantize(mlp(), "int4"), "int4")
    model = network(
        [make_node("MatMul", ["x", "w"], ["y"])], normal(0, 1, 2), {"w": normal(0, 2, 2) * np.inf}
    )
    with pytest.raises(InputError, match="weight 'w' of 'y_node' holds NaN or infinity"):
        sonnx_q.quantize(model, "int4")


def test_a_mask_of_infinities_and_stale_inner_shapes_do_not_stop_calibration():
    nodes = [
        make_node("Log", ["x"], ["mask"]),
        make_node("Tanh", ["x"], ["a"]),
        make_node("MatMul", ["a", "w"], ["scores"]),
        make_node("Add", ["scores", "mask"], ["masked"]),
        make_node("Softmax", ["masked"], ["b"]),
        make_node("MatMul", ["b", "v"], ["y"]),
    ]
    model = network(nodes, normal(0, 1, 32), {"w": normal(0, 32, 32, scale=0.1), "v": normal(1, 32, 32)}, ())
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    feeds = [{"x": np.maximum(normal(2, 50, 32), 0)}]
    assert error_of(sonnx_q.quantize(model, "int8", feeds), model, feeds) < 0.03
