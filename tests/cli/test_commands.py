import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from sonnx_q.cli import inspection, peers
from tests.support import run_onnxruntime
from tests.tools_support import normal, parsed, types, weights

ROOT = Path(__file__).parents[2]
COMMANDS = ["inspect", "run", "quantize", "autocast", "compare", "bench"]
UNRULY = "[red]a\x1b[2J\nb\u202e:smile:"


def expected_y():
    stored = weights(onnx.load("model.onnx"))
    return np.maximum(np.load("feed.npz")["x"].astype(float) @ stored["w"], 0) @ stored["v"]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "sonnx_q", "quantize", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnx_ir"}
    assert "rich" not in imported or "typer.rich_utils" in imported  # an older typer loads it for any help


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(shell, command):
    assert f"  sonnx-q {command} model.onnx" in shell.text(f"{command} --help")


def test_version(shell):
    assert shell.text("--version").startswith("sonnx-q ")


def test_the_manual_s_examples_run(shell):
    for folder in ("calibration", "test"):
        Path(folder).mkdir()
        np.savez(f"{folder}/0.npz", x=normal(16, 64))
    lines = (ROOT / "docs/cli.md").read_text().splitlines()
    examples = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("sonnx-q ")]
    examples = [words for words in examples if not {"folder/", "program.py"} & {*words}]
    assert {words[0] for words in examples} == {*COMMANDS}
    for words in examples:
        assert shell.text(" ".join(words))


def test_inspect(shell):
    assert shell.json("inspect model.onnx") == {
        "opsets": {"ai.onnx": 21, "trt": 1, "own": 1, "com.microsoft": 1},
        "inputs": [{"name": "x", "type": "float32", "shape": ["batch", 64]}],
        "outputs": [{"name": "y", "type": "float32", "shape": ["batch", 8]}],
        "operators": {"MatMul": 2, "Relu": 1},
        "weight_bytes": {"float32": 4 * 64 * (64 + 8)},
        "repairs": [],
        "unsupported": [],
        "problem": None,
    }


def test_inspect_lists_repairs_and_unsupported_nodes(shell):
    onnx.save(parsed("g (float[2] x) => (float[2] y) { y = own.Odd(h)  h = Relu(x) }"), "odd.onnx")
    facts = shell.json("inspect odd.onnx")
    assert facts["unsupported"] == [{"node": "y", "operator": "own::Odd"}]
    assert ["order" in repair for repair in facts["repairs"]] == [True]
    assert "It cannot run: unknown operator: own::Odd" in shell.text("inspect odd.onnx")


def test_run_prints_and_saves(shell):
    (feed,) = shell.json("run model.onnx feed.npz")["feeds"]
    np.testing.assert_allclose(feed["outputs"]["y"], expected_y(), atol=1e-3)
    assert "[32, 8]" in shell.text("run model.onnx feed.npz -o one.npz")
    np.testing.assert_allclose(np.load("one.npz")["y"], expected_y(), atol=1e-3)
    shell.text("run model.onnx feed.npz --batch-size 20 -o two.npz")
    saved = np.load("two.npz")
    np.testing.assert_allclose(np.concatenate([saved["0/y"], saved["1/y"]]), expected_y(), atol=1e-3)


def test_run_gives_every_type_in_a_portable_form(shell):
    text = """g (float[3] x, string[1] s) => (bfloat16[3] half, seq(float[3]) both, string[1] same) {
        half = Cast<to = 16>(x)  both = SequenceConstruct(x, x)  same = Identity(s) }"""
    onnx.save(parsed(text), "types.onnx")
    Path("types.json").write_text('{"x": [1.5, -Infinity, NaN], "s": ["\\u00e9"]}')
    x = [1.5, "-Infinity", "NaN"]
    (feed,) = shell.json("run types.onnx types.json")["feeds"]
    assert feed["outputs"] == {"half": x, "both": [x, x], "same": ["é"]}
    shell.text("run types.onnx types.json -o out.npz")
    saved = {name: (y.dtype.kind, y[0]) for name, y in np.load("out.npz").items()}
    assert saved == {"half": ("f", 1.5), "both/0": ("f", 1.5), "both/1": ("f", 1.5), "same": ("U", "é")}


def test_quantize_and_compare_agree_with_onnxruntime(shell):
    facts = shell.json("quantize model.onnx --scheme int4 --block-size 16 --exclude y -o small.onnx")
    assert facts["weight_bytes"]["after"] == 64 * 64 // 2 + 2 * 4 * 64 + 4 * 64 * 8
    (y,) = run_onnxruntime(onnx.load("small.onnx"), dict(np.load("feed.npz")))
    found = shell.json("compare model.onnx small.onnx feed.npz")
    assert found["error"] == pytest.approx(
        np.linalg.norm(y - expected_y()) / np.linalg.norm(expected_y()), 1e-3
    )
    assert found["layers"][0]["name"] == "first"


def test_quantize_meets_an_error_budget(shell):
    facts = shell.json("quantize model.onnx feed.npz --scheme int8 --max-error 0 -o same.onnx")
    assert sorted(facts["kept_wide"]) == ["first", "y"]


def test_autocast(shell):
    facts = shell.json("autocast model.onnx feed.npz --type bf16 --keep-io-types --exclude Re* -o half.onnx")
    assert list(facts["kept_wide"]) == ["hidden"]
    found = types(onnx.load("half.onnx"))
    assert [found[name] for name in ("x", "w", "hidden")] == ["float32", "bfloat16", "float32"]


def test_bench(shell):
    facts = shell.json("bench model.onnx --size batch=5 --runs 3 --threads 1")
    assert (facts["inputs"], facts["runs"], facts["threads"]) == ({"x": [5, 64]}, 3, 1)
    assert "'first'" in facts["profile"][0]["nodes"][0]
    assert "[32, 64]" in shell.text("bench model.onnx feed.npz --runs 1")


def test_bench_against_other_runtimes(shell, monkeypatch):
    command = "bench model.onnx feed.npz --runs 2 --against onnxruntime,openvino"
    ours, *theirs = shell.json(command)["against"].values()
    assert [(x["runtime"].split()[0], x["verdict"]) for x in theirs] == [
        ("onnxruntime", "agrees"),
        ("openvino", "agrees"),
    ]
    assert theirs[0]["over_sonnx_q"] == theirs[0]["seconds"] / ours["seconds"]
    monkeypatch.setitem(peers.LOADERS, "onnxruntime", lambda *_: lambda feed: [feed["x"][:, :8]])
    monkeypatch.setitem(sys.modules, "openvino", None)
    text = shell.text(command)
    assert "differs" in text
    assert "Not timed in openvino: it is not installed" in text
    assert "'tvm'" in shell.error("bench model.onnx --against tvm")


@pytest.mark.parametrize(
    "command",
    [
        "inspect odd.onnx",
        "run odd.onnx x.npy",
        "bench odd.onnx --runs 1",
        "compare odd.onnx odd.onnx x.npy",
        "run odd.onnx",
    ],
)
def test_names_stay_text(shell, command):
    model = parsed("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    (node,), graph = model.graph.node, model.graph
    node.name = node.input[0] = graph.input[0].name = UNRULY
    node.output[0] = graph.output[0].name = UNRULY + "!"
    onnx.save(model, "odd.onnx")
    np.save("x.npy", normal(2))
    printed = "".join(shell(command)[1:])
    assert r"[red]a\x1b[2J\nb\u202e:smile:" in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("inspect missing.onnx", "missing.onnx"),
        ("inspect feed.npz", "not an ONNX model"),
        ("run model.onnx", "the model takes x"),
        ("bench model.onnx --size rows=3", "the named axes are batch"),
        ("bench model.onnx feed.npz --size batch=3", "cannot be used with data"),
        ("autocast model.onnx --exclude Conv -o out.onnx", "'Conv' matches no node"),
        ("quantize model.onnx --scheme int8 -o out.onnx", "--no-activations quantizes"),
        ("quantize model.onnx --scheme int4 --max-error 1 -o out.onnx", "--max-error needs calibration data"),
        ("quantize model.onnx --scheme int4 --block-size 1 -o out.onnx", "--block-size is 1"),
        ("compare model.onnx sub.onnx feed.npz", "do not correspond"),
    ],
)
def test_an_error_is_one_line(shell, command, cause):
    assert cause in shell.error(command)


def test_a_wrong_flag_has_status_2(shell):
    status, _, err = shell("quantize model.onnx --scheme int3 -o out.onnx")
    assert status == 2
    assert "int3" in err


def test_a_fault_shows_its_traceback_only_on_request(shell, monkeypatch):
    monkeypatch.setattr(inspection, "inspect_model", lambda path: 1 / 0)
    status, _, err = shell("inspect model.onnx")
    assert (status, err.count("\n"), "SONNX_Q_TRACEBACK" in err) == (1, 1, True)
    monkeypatch.setenv("SONNX_Q_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        shell("inspect model.onnx")
