"""`sonnx-q finetune`."""

import logging
from pathlib import Path
from typing import NamedTuple

from sonnx_q.cli.terminal import Result
from sonnx_q.eager.device import CPU
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.generation.documents import text_files
from sonnx_q.generation.files import Files
from sonnx_q.generation.folders import check_new_folder, folder_like
from sonnx_q.generation.whole import WholeSequences
from sonnx_q.graph.files import check_destination
from sonnx_q.graph.model_files import save_model
from sonnx_q.opt.ranks import world
from sonnx_q.report.progress import Tracker
from sonnx_q.report.text import printable
from sonnx_q.sonnx.sonnx_model import SONNXModel
from sonnx_q.tuning import tasks
from sonnx_q.tuning.loop import Saving, Schedule, held_back_loss, train

_RANK = 8
_RATE_OF_ADAPTERS, _RATE_OF_WEIGHTS = 1e-3, 2e-5


class Adapters(NamedTuple):
    rank: int | None
    alpha: float | None
    targets: list[str] | None
    merges: bool


class Data(NamedTuple):
    paths: list[Path]
    teacher: str | None
    tokens: int | None
    batch_size: int | None


def finetune(
    source: str,
    file: str | None,
    output: Path,
    data: Data,
    adapters: Adapters,
    schedule: Schedule,
    saving: Saving,
) -> Result | None:
    """Only the first rank writes, and has a result."""
    if missing := [path for path in data.paths if not path.exists()]:
        raise InputError(f"there is no file or folder {missing[0]}")
    texts = text_files(data.paths)
    if others := [path for path in data.paths if texts and not text_files([path])]:
        raise InputError(f"{others[0]} is no text, as the rest of the data is; expected .txt, .md or .jsonl")
    if not texts and (data.teacher is None or data.tokens or file):
        raise InputError(
            "the data holds no .txt, .md or .jsonl; feeds need a --teacher, and no --tokens or --file"
        )
    decoder = WholeSequences(source, file) if texts else None
    path, folder = (decoder.path, decoder.files) if decoder else (Path(source), None)
    destination = _destination(output, path, folder, data.teacher)

    ranks, has_adapters = world(), data.teacher is None or any(adapters)
    CPU.SetRandSeed(schedule.seed)
    net = SONNXModel(path)
    if has_adapters:
        net.add_lora(adapters.rank or _RANK, adapters.alpha, adapters.targets)
    if adapters.merges:  # fail now, and not after the training
        SONNXModel(path).add_lora(1, targets=adapters.targets).merge_lora()
    if decoder:
        teacher = WholeSequences(data.teacher) if data.teacher else None
        task = tasks.on_text(net, decoder, teacher, texts, data.tokens, data.batch_size or 1)
    else:
        task = tasks.on_feeds(net, path, Path(str(data.teacher)), data.paths, data.batch_size)
    rate = schedule.learning_rate or (_RATE_OF_ADAPTERS if has_adapters else _RATE_OF_WEIGHTS)
    with Tracker(None if ranks.rank == 0 else False) as tracker:
        outcome = train(task, schedule._replace(learning_rate=rate), saving, tracker)
        if adapters.merges:
            net.merge_lora()
            outcome = outcome._replace(
                held_back_after=held_back_loss(task, outcome.training_batches, tracker)
            )
    if ranks.rank:
        return None
    files = _write(net, output, destination, folder)
    saving.path.unlink(missing_ok=True)
    before, after = outcome.held_back_before, outcome.held_back_after
    if not after < before:
        logging.warning("the held-back loss has not fallen; try a lower --learning-rate, or more data")
    text = f"After {outcome.steps} steps, the held-back loss went from {before:.4g} to {after:.4g}."
    return Result(outcome._asdict() | {"files": files}, f"{text}\n{printable(f'Wrote {output}.')}")


def _destination(output: Path, path: Path, files: Files | None, teacher: str | None) -> Path:
    """A language model goes into a folder like its own, unless `output` names an .onnx file."""
    inputs = [path, *map(Path, filter(None, [teacher]))]
    if files is None or output.suffix.lower() == ".onnx":
        check_destination(output, ".onnx", inputs)
        return output
    check_new_folder(output)
    return output / files.decoder


def _write(net: SONNXModel, output: Path, destination: Path, files: Files | None) -> list[str]:
    if (model := net.sg_ir._imported.written_back()) is None:
        raise UnsupportedError("weights inside the file's functions have changed, and cannot be written back")
    if files is None or destination == output:
        return [str(x) for x in save_model(model, destination)]
    with folder_like(files, output) as draft:
        written = [output / x.relative_to(draft) for x in save_model(model, draft / files.decoder)]
    return [str(x) for x in dict.fromkeys([*written, *sorted(x for x in output.iterdir() if x.is_file())])]
