"""The tutorials' `python` and `sh` blocks. Small models stand in for those that `console` blocks fetch."""

import io
import re

import onnx
import pytest

import sonnx_q
from models import resnet
from tests.cli.conftest import shell as shell
from tests.docs.pages import DOCS, write_language_model
from tests.training import fresh_mode as fresh_mode
from tests.training import noise


@pytest.fixture
def follow(shell, tmp_path, monkeypatch):
    """Gives the page's variables, and what each of its commands printed."""
    write_language_model(tmp_path / "float")
    net, x = resnet.ResNet((1, 1), (16, 32), bottleneck=True, stem_width=8, classes=10), noise(1, 3, 224, 224)
    x.name = "image"
    net.compile([x], is_train=False)
    sonnx_q.save(sonnx_q.to_onnx([x], [net(x)], "resnet", {"image": {0: "batch"}}), "resnet.onnx")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))

    def run(page):
        scope, printed = {}, []
        text = (DOCS / "tutorials" / page).read_text()
        for language, code in re.findall(r"^```(python|sh)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
            if language == "python":
                exec(compile(code, page, "exec"), scope)
                continue
            for line in code.splitlines():
                printed.append(shell.text(line.removeprefix("sonnx-q ")))
        return scope, printed

    return run


def test_the_language_model(follow, tmp_path):
    scope, _ = follow("language-model.md")
    assert (tmp_path / "small/file.onnx").stat().st_size < (tmp_path / "float/file.onnx").stat().st_size
    assert 0 < scope["logits"].kl_divergence < 0.1
    assert [message["role"] for message in scope["messages"]] == 2 * ["user", "assistant"]


def test_the_vision_model(follow, tmp_path):
    scope, [bench, _] = follow("vision.md")
    assert max(scope["spared_error"], scope["repaired_error"]) < scope["found"].error
    assert "onnxruntime" in bench
    assert "Not timed" not in bench
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_fine_tuning(follow):
    sonnx_q.quantize("float", "int4", algorithm="rtn", output="small")
    scope, _ = follow("finetuning.md")
    assert any("lora" in x.name for x in onnx.load("tuned/file.onnx").graph.initializer)
    assert scope["losses"][-1] < scope["losses"][0]
    assert onnx.load("resnet.tuned.onnx").graph.node == onnx.load("resnet.onnx").graph.node
