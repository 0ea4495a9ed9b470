import io
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.generation import decoders
from tests.generation.decoders import BEGIN, END, scripted


def test_generate(shell, tmp_path, monkeypatch):
    (folder := tmp_path / "lm").mkdir()
    scripted(folder, "ab語 c.d".encode())
    status, out, err = shell("generate lm ab --stop .")
    assert (status, out) == (0, "語 c\n")
    assert "2 tokens of prompt" in err
    assert "tokens a second" in err
    monkeypatch.setattr(sys, "stdin", io.StringIO("a"))
    facts = shell.json("generate lm --max-tokens 1 --temperature 0.01 --top-k 3 --seed 1")
    assert (facts["text"], facts["tokens"], facts["finish_reason"]) == ("b", [98], "max_tokens")
    assert bytes(shell.json("generate lm hi --system no")["prompt_tokens"][1:11]) == b"system: no"
    assert "--top-p is 0" in shell.error("generate lm a --top-p 0")
    assert "cannot fill in the input 'x'" in shell.error("generate model.onnx a")


def test_generate_from_features(shell, tmp_path):
    decoders.encoder_decoder(tmp_path / "lm", features=True)
    decoders.add_tokenizer(tmp_path / "lm")
    np.save("sound.npy", sound := np.random.default_rng(0).normal(size=(3, decoders.WIDTH)))
    facts = shell.json("generate lm --features sound.npy --prefix <s> --max-tokens 3")
    assert facts["tokens"] == decoders.greedy([BEGIN], 3, source=sound)
    assert "is not an .npy file" in shell.error("generate lm --features feed.npz")


def test_chat_remembers_until_it_is_cleared(shell, tmp_path, monkeypatch):
    def turn(role, text):
        return [BEGIN, *f"{role}: {text}".encode(), END, 10]

    (folder := tmp_path / "lm").mkdir()
    asking = [BEGIN, *b"assistant:"]
    script = [*turn("user", "a"), *asking, *b" one", END, 0, 0, *turn("user", "b"), *asking, *b" two"]
    scripted(folder, script)
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n\nb\n/clear\nc\n"))
    assert shell.text("chat lm") == " one\n two\n one\n"


@pytest.mark.parametrize("command", [["generate", ".", "a"], ["chat", "."]])
def test_ctrl_c_ends_the_text_cleanly(tmp_path, command):
    decoders.genai(decoders.add_tokenizer(tmp_path))
    decoders.write_json(tmp_path / "generation_config.json", suppress_tokens=list(range(258)))
    program = """if True:
        import os, signal, sonnx_q.cli.app, sonnx_q.cli.generating as generating
        signal.signal(signal.SIGINT, signal.default_int_handler)
        write, pieces = generating.write, []
        def counted(text):
            write(text), pieces.append(text)
            if len(pieces) == 3:
                os.kill(os.getpid(), signal.SIGINT)
        generating.write = counted
        sonnx_q.cli.app.main()"""
    arguments = [sys.executable, "-c", program, command[0], tmp_path, *command[2:]]
    ended = subprocess.run(arguments, input="a\nb\n", capture_output=True, text=True, timeout=120)
    assert ended.returncode == 128 + signal.SIGINT
    assert (len(ended.stdout.split()), ended.stdout[-1]) == (3, "\n")
    assert ended.stderr.count("\n") == 1
    assert "3 new" in ended.stderr


@pytest.mark.parametrize("layout", [decoders.optimum, decoders.encoder_decoder])
def test_bench_knows_decoders(shell, tmp_path, layout):
    layout(tmp_path / "lm")
    facts = shell.json("bench lm --context 20 --runs 2")
    assert (facts["prompt_tokens"], facts["runs"]) == (20, 2)
    assert facts["tokens_per_second"] == 1 / facts["seconds"]["median"]
    assert "attention" in {step["kernel"] for step in facts["profile"]}
    [file] = (tmp_path / "lm").glob("[dm]*.onnx")
    assert "after 128 random ones" in shell.text(f"bench {file} --runs 1")
    assert "for language models" in shell.error("bench model.onnx feed.npz --context 3")
