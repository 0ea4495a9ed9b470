import fnmatch
import shutil
import sys
from types import SimpleNamespace

import onnx
import pytest

from sonnx_q import InputError, InvalidModelError, LanguageModel
from sonnx_q.generation.files import find_files
from tests.generation import decoders

VARIANTS = [
    f"onnx/{part}{suffix}.onnx"
    for part in ("encoder_model", "decoder_model_merged")
    for suffix in ("", "_q4")
]


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("names", "file", "wanted"),
    [
        (["model.onnx", "model_q4.onnx"], None, ["model.onnx"]),
        (["mine.onnx"], None, ["mine.onnx"]),
        (VARIANTS, None, [VARIANTS[2], VARIANTS[0]]),
        (VARIANTS, "decoder_model_merged_q4.onnx", [VARIANTS[3], VARIANTS[1]]),
        ([VARIANTS[0], VARIANTS[3]], VARIANTS[3], [VARIANTS[3], VARIANTS[0]]),
        (
            ["decoder_model.onnx", "decoder_with_past_model.onnx"],
            None,
            ["decoder_with_past_model.onnx", "decoder_model.onnx"],
        ),
    ],
)
def test_which_files_are_chosen(tmp_path, names, file, wanted):
    touch(tmp_path, names)
    files = find_files(tmp_path, file)
    assert (files.folder, files.names) == (tmp_path, wanted)
    assert find_files(tmp_path / wanted[0], None) == files


@pytest.mark.parametrize(
    ("source", "file", "message"),
    [
        (".", None, r"holds a\.onnx, b\.onnx, so choose"),
        (".", "c.onnx", r"has no c\.onnx"),
        ("a.onnx", "b.onnx", "is a file already"),
        ("models/c.onnx", None, "no file or folder"),
        ("nothing", None, "no file or folder"),
        (3, None, "not int"),
    ],
)
def test_sources_that_are_none(tmp_path, monkeypatch, source, file, message):
    touch(tmp_path, ["a.onnx", "b.onnx"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        LanguageModel(source, file=file)


@pytest.mark.parametrize("text", ["{", "[]", '{"max_position_embeddings": "many"}', '{"text_config": 3}'])
def test_a_broken_config(tmp_path, text):
    decoders.optimum(tmp_path)
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InvalidModelError, match=r"config|max_position_embeddings"):
        LanguageModel(tmp_path)


def test_only_the_chosen_variant_is_downloaded(tmp_path, monkeypatch):
    remote, snapshot = tmp_path / "remote", tmp_path / "snapshot"
    decoders.optimum(remote / "cpu/onnx")
    decoders.add_tokenizer(remote / "cpu")
    model = onnx.load(remote / "cpu/onnx/model.onnx")
    onnx.save(model, remote / "cpu/onnx/model_q4.onnx", save_as_external_data=True, location="weights")
    names = [path.relative_to(remote).as_posix() for path in remote.rglob("*") if path.is_file()]

    def download(repository, name, revision=None):
        assert repository == "owner/name"
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / name, snapshot / name)

    def download_all(repository, allow_patterns):
        for pattern in allow_patterns:
            for name in fnmatch.filter(names, pattern):
                download(repository, name)
        return snapshot

    def offline(*arguments, **keywords):
        raise ConnectionError("no network")

    hub = SimpleNamespace(hf_hub_download=download, snapshot_download=download_all)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    for hub.list_repo_files in (lambda repository, revision: names, offline):
        lm = LanguageModel("owner/name/cpu", file="model_q4.onnx")
        assert lm.generate("ab", max_tokens=2).finish().tokens == decoders.greedy(b"ab", 2)
    assert sorted(path.name for path in (snapshot / "cpu/onnx").iterdir()) == ["model_q4.onnx", "weights"]
    hub.snapshot_download = offline
    with pytest.raises(InputError, match="cannot be downloaded: no network"):
        LanguageModel("owner/other")
