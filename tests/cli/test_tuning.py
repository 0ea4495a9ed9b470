import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import sonnx_q
from tests.generation import decoders
from tests.support import run_onnxruntime
from tests.tools_support import normal
from tests.training import fresh_mode as fresh_mode

TEXT = "abcde" * 60
FLAGS = "--tokens 10 --learning-rate 0.03"


@pytest.fixture
def lm(shell):
    decoders.genai(Path("lm"))
    decoders.add_tokenizer(Path("lm"))
    Path("text.txt").write_text(TEXT)


def loss_in(folder):
    """Of the last ten tokens of the text, as the generator computes it."""
    ids = list(TEXT[-20:-9].encode())
    logits = sonnx_q.LanguageModel(folder).context().feed_all(ids[:-1]).astype(float)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[range(10), ids[1:]])


@pytest.mark.parametrize("layout", [decoders.genai, decoders.sliding, decoders.hybrid, decoders.merged])
@pytest.mark.parametrize("flags", ["--batch-size 2", "--merge --rank 4 --accumulate 2"])
def test_lora_on_text_gives_a_folder_that_has_learnt_it(shell, layout, flags):
    layout(Path("lm"))
    decoders.add_tokenizer(Path("lm"))
    Path("text.txt").write_text(TEXT)
    facts = shell.json(f"finetune lm text.txt -o tuned --steps 25 {FLAGS} {flags}")
    losses = [facts["held_back_before"], facts["held_back_after"]]
    assert losses == pytest.approx([loss_in("lm"), loss_in("tuned")], 1e-3)
    assert losses[1] < losses[0] / 3
    assert sorted(x.name for x in Path("tuned").iterdir()) == sorted(x.name for x in Path("lm").iterdir())
    [file] = Path("tuned").glob("*.onnx")
    assert any("lora" in x.name for x in onnx.load(file).graph.initializer) == ("--merge" not in flags)


def test_documents_and_chats_in_json_lines(shell, lm):
    lines = [{"text": "a" * 30}, {"messages": [{"role": "user", "content": "b" * 20}]}]
    Path("data").mkdir()
    Path("data/a.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    facts = shell.json("finetune lm data -o tuned.onnx --tokens 2")
    assert facts["training_batches"] + facts["held_back_batches"] == (30 + len("<user: >\n") + 20 - 1) // 2
    Path("data/b.jsonl").write_text('{"text": "a"}\n{"prompt": "a"}')
    assert 'b.jsonl, line 2: expected an object with "text"' in shell.error("finetune lm data -o other")


@pytest.mark.parametrize("flags", ["--learning-rate 0.01", "--rank 16 --learning-rate 0.01"])
def test_distillation_wins_back_some_of_the_error(shell, flags):
    def sample(count, seed):
        return normal(count, 6, seed=seed) @ normal(6, 64, seed=3) / 3

    np.save("x.npy", sample(640, 4))
    onnx.save(sonnx_q.quantize("model.onnx", "int4"), "int4.onnx")
    shell.text(
        f"finetune int4.onnx x.npy --batch-size 32 --teacher model.onnx --steps 150 -o better.onnx {flags}"
    )
    wanted, before, after = (
        run_onnxruntime(onnx.load(f"{name}.onnx"), {"x": sample(200, 5)})[0]
        for name in ("model", "int4", "better")
    )
    assert np.linalg.norm(after - wanted) < 0.8 * np.linalg.norm(before - wanted)


def test_a_language_model_learns_from_a_teacher(shell, lm):
    shutil.copytree("lm", "int4")
    onnx.save(sonnx_q.quantize("lm/file.onnx", "int4", block_size=16), "int4/file.onnx")
    facts = shell.json(
        "finetune int4 text.txt --teacher lm --rank 4 -o tuned --tokens 10 --learning-rate 0.003"
    )
    assert 0 < facts["held_back_after"] < facts["held_back_before"] / 2


KILLED = """if True:
    import os, sonnx_q.cli.app, sonnx_q.opt as opt
    step = opt.Optimizer.step
    def fatal(self):
        if float(self.step_counter) == 7:
            os.kill(os.getpid(), 9)
        step(self)
    opt.Optimizer.step = fatal
    sonnx_q.cli.app.main()"""


def test_a_killed_run_resumes_to_the_same_bits(shell, lm):
    command = f"finetune lm text.txt --steps 12 --save-every 5 --accumulate 2 {FLAGS} -o"
    shell.text(f"{command} whole.onnx")
    assert subprocess.call([sys.executable, "-c", KILLED, *command.split(), "cut.onnx"]) == -9
    assert "--resume" in shell.error(f"{command} cut.onnx")
    assert "other settings" in shell.error(f"{command} cut.onnx --resume --seed 1")
    assert shell.json(f"{command} cut.onnx --resume")["resumed_at"] == 5
    assert Path("cut.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert not list(Path().glob("*checkpoint*"))


def test_two_ranks_train_as_one_that_accumulates(shell, lm):
    command = f"finetune lm text.txt --steps 5 --save-every 2 {FLAGS}"
    alone = shell.json(f"{command} --accumulate 2 -o one")
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-m", "sonnx_q"]
    together = json.loads(
        subprocess.check_output([*launcher, *command.split(), "-o", "two", "--json"], timeout=200)
    )
    assert together["held_back_after"] == pytest.approx(alone["held_back_after"], 1e-4)
    assert loss_in("two") == pytest.approx(loss_in("one"), 1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lm none.txt -o out", "no file or folder none.txt"),
        ("lm text.txt feed.npz -o out", "feed.npz is no text"),
        ("lm text.txt -o lm", "no empty folder"),
        ("lm text.txt -o lm/file.onnx", "one of the inputs"),
        ("lm text.txt -o out", "has 300 tokens"),
        ("lm text.txt -o out --tokens 701", "context length 700"),
        ("lm text.txt -o out --tokens 9 --target nothing", "matches no linear layer"),
        ("model.onnx feed.npz -o out.onnx", "need a --teacher"),
        ("model.onnx feed.npz --teacher sub.onnx -o out.onnx", "the teacher goes from a, b"),
        ("model.onnx feed.npz --teacher model.onnx -o out.onnx", "must be held back"),
    ],
)
def test_refusals(shell, lm, arguments, message):
    assert message in shell.error(f"finetune {arguments}")
    assert not list(Path().glob("out*"))
