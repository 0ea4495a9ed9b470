import sys
from pathlib import Path

import pytest

from sonnx_q.cli import peers
from sonnx_q.cli.quantizing import bytes_in
from tests.generation import decoders


def test_sizes():
    sizes = {"92MB": 92_000_000, "105.5 mb": 105_500_000, "1.5GiB": 3 << 29, "4k": 4000, "700": 700}
    assert {text: bytes_in(text) for text in sizes} == sizes


def test_a_file_within_a_size(shell):
    facts = shell.json("quantize model.onnx feed.npz --scheme int4 --max-size 4.5kB --effort quick -o q.onnx")
    assert facts["file_bytes"]["after"] == Path("q.onnx").stat().st_size <= 4500
    assert facts["formats"] == {"int4": 1, "int8": 1}
    assert "such as 92MB" in shell.error("quantize model.onnx --scheme int4 --max-size big -o q.onnx")


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_the_result_is_tried_in_its_target(shell, target):
    check = shell.json(f"quantize model.onnx feed.npz --scheme int4 --target {target} -o q.onnx")["check"]
    assert check["error"] == pytest.approx(
        shell.json("compare model.onnx q.onnx feed.npz")["error"], rel=0.05
    )
    assert check["difference_from_sonnx_q"] < 0.02
    assert min(check["seconds"].values()) > 0


def test_a_target_that_is_absent_or_fails(shell, monkeypatch):
    command = "quantize model.onnx --scheme int8 --dynamic --target onnxruntime -o q.onnx"
    monkeypatch.setitem(peers.LOADERS, "onnxruntime", lambda runtime, path, threads: {}["no kernel"])
    assert "q.onnx was written, but fails in onnxruntime; so does the original" in shell.error(command)
    assert "check" not in shell.json(f"{command} --no-check")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "onnxruntime is not installed" in shell.text(command)


def test_a_language_model_in_one_command(shell, tmp_path):
    decoders.merged(tmp_path / "lm")
    decoders.add_tokenizer(tmp_path / "lm")
    Path("text.txt").write_text("a few words to calibrate on")
    facts = shell.json("quantize lm text.txt --scheme int4 --block-size 16 --effort quick -o small")
    assert facts["files"] == ["small/decoder_model_merged.onnx"]
    assert facts["check"]["kl_divergence"] > 0
    assert "perplexity" in shell.text("compare lm small text.txt --html page.html")
    shell.text("generate small ab --max-tokens 2")


def test_a_note_among_feeds_is_no_calibration_text(shell):
    Path("data").mkdir()
    Path("feed.npz").rename("data/feed.npz")
    Path("data/README.md").write_text("What these are.")
    assert shell.json("quantize model.onnx data --batch-size 8 --scheme int8 -o q.onnx")["formats"] == {
        "int8": 2
    }


def test_a_chosen_file_gets_the_recipe_of_its_folder(shell):
    decoders.genai(Path("lm"))
    shell.text("quantize lm --scheme int4 --effort quick --no-check -o whole.onnx")
    shell.text("quantize lm --file file.onnx --scheme int4 --effort quick --no-check -o chosen.onnx")
    assert Path("chosen.onnx").read_bytes() == Path("whole.onnx").read_bytes()
