"""Language models: a folder in, a folder out."""

import json

import numpy as np
import onnx
import pytest

import sonnx_q
from sonnx_q import InputError, LanguageModel
from sonnx_q.generation.feeds import Reader
from sonnx_q.generation.files import find_files
from tests.generation import decoders
from tests.networks import distance
from tests.support import run_onnxruntime

TEXT = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz  "), 300))
IDS = list(b"some other text")


def folder_of(layout, path, **options):
    layout(path, **options)
    return decoders.add_tokenizer(path)


def record_of(path):
    return json.loads({x.key: x.value for x in onnx.load(path).metadata_props}["sonnx_q.quantize"])


@pytest.mark.parametrize("layout", decoders.LAYOUTS)
def test_each_layout_is_calibrated_and_runs_as_it_did(layout, tmp_path):
    folder = folder_of(layout, tmp_path / "lm")
    small = sonnx_q.quantize(
        folder, "int8", iter([TEXT]), activations=False, effort="quick", output=tmp_path / "small"
    )
    files = find_files(small, None)
    assert files[1:] == find_files(folder, None)[1:]
    assert (small / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert "uncalibrated" not in record_of(small / files.decoder)
    found, expected = (LanguageModel(x).context().feed_all(IDS) for x in (small, folder))
    assert 1e-4 < distance([found], [expected]) < 0.05


@pytest.mark.parametrize("layout", [decoders.optimum, decoders.merged, decoders.pair, decoders.one_token])
def test_the_feeds_give_the_true_logits_in_onnxruntime(layout, tmp_path):
    reader = Reader(files := find_files(folder_of(layout, tmp_path), None))
    [sample] = reader.of_inputs(reader.windows(["twelve bytes"]))
    assert sample.ids.tolist() == list(b"twelve bytes")
    for name in files.names:
        feeds = list(reader.feeds(name, [sample]))
        assert feeds
        for feed in feeds:
            logits = run_onnxruntime(onnx.load(tmp_path / name), feed)[0][0]
            np.testing.assert_allclose(logits, decoders.truth(sample.ids)[feed["position_ids"][0]], atol=1e-3)


def test_without_text_the_model_writes_its_own(tmp_path):
    folder = folder_of(decoders.optimum, tmp_path / "lm")
    decoders.write_json(folder / "config.json", max_position_embeddings=40)
    own, plain = (sonnx_q.quantize(folder, "int4", algorithm=x, block_size=16) for x in ("gptq", "rtn"))
    texts = [x.ids for x in Reader(find_files(folder, None)).written(3)]
    assert {len(x) for x in texts} == {40}
    feeds = list(
        Reader(find_files(folder, None)).feeds(
            "model.onnx", Reader(find_files(folder, None)).of_inputs(texts)
        )
    )
    errors = [sonnx_q.compare(folder, x, feeds).outputs["logits"].kl_divergence for x in (own, plain)]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("features", [False, True])
def test_an_encoder_decoder_is_calibrated_on_its_own_answers(features, tmp_path):
    folder = folder_of(decoders.encoder_decoder, tmp_path / "lm", features=features)
    sound = np.random.default_rng(0).normal(size=(2, 5, decoders.WIDTH)).astype("f")
    small = sonnx_q.quantize(
        folder, "int8", [sound] if features else "a b c", effort="quick", output=tmp_path / "small"
    )
    assert "uncalibrated" not in record_of(small / "decoder_model_merged.onnx")
    source = sound[0] if features else "a b c"
    found, expected = (LanguageModel(x).context(source).feed([7]) for x in (small, folder))
    assert distance([found], [expected]) < 0.1


def test_a_failure_leaves_no_folder(tmp_path):
    folder = folder_of(decoders.pair, tmp_path / "lm")
    for calibration, options, cause in [
        (TEXT, {"exclude": "nothing"}, "matches no layer"),
        ("missing.txt", {}, "no file or folder missing.txt"),
        ("", {}, "the text is empty"),
        (TEXT, {"output": folder}, "is no empty folder"),
        (TEXT, {"output": None}, "must name a folder"),
    ]:
        with pytest.raises(InputError, match=cause):
            sonnx_q.quantize(folder, "int4", calibration, **{"output": tmp_path / "small"} | options)
    assert list(tmp_path.iterdir()) == [folder]
    small = sonnx_q.quantize(folder, "int4", algorithm="rtn", embeddings=True, output=tmp_path / "small")
    with pytest.raises(InputError, match="quantized already"):
        sonnx_q.quantize(small, "int4", output=tmp_path / "smaller")


@pytest.mark.parametrize("options", [{"exclude": ["Gather"], "effort": "quick"}, {"effort": "thorough"}])
def test_a_file_of_embeddings_is_neither_tuned_nor_needed(options, tmp_path):
    decoders.transformers_js(source := tmp_path / "float")
    decoders.add_tokenizer(source)
    sonnx_q.quantize(source, "int4", ["ab " * 200], embeddings=True, output=tmp_path / "small", **options)
    kinds = {node.op_type for node in onnx.load(tmp_path / "small/onnx/embed_tokens.onnx").graph.node}
    assert ("GatherBlockQuantized" in kinds) != ("exclude" in options)
