"""Real models and inputs for the benchmarks. Each model is fetched from its publisher once, and cached.

Needs torch, onnxscript, transformers and scikit-learn. SONNX_Q_MODELS names the cache folder.
"""

import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx

import sonnx_q
from benchmarks import kinds
from benchmarks.inputs import Feed, crops, passages
from sonnx_q.autocast import convert_to_mixed_precision
from sonnx_q.formats.dtypes import Array

FOLDER = Path(os.environ.get("SONNX_Q_MODELS", Path.home() / ".cache" / "sonnx_q" / "models"))
MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def encoder_feed(ids: Array) -> Feed:
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def decoder_feed(ids: Array, cached: int = 0) -> Feed:
    """SmolLM2's inputs, with noise for the keys and values of `cached` earlier tokens."""
    noise = np.random.default_rng(0).standard_normal((60, 1, 3, cached, 64), np.float32)
    names = [f"past_{part}_{layer}" for layer in range(30) for part in ("keys", "values")]
    return {"input_ids": ids} | dict(zip(names, noise, strict=True))


def _export(
    net: Any, call: Callable[..., Any], feed: Feed, outputs: list[str], axes: list[Any], path: Path
) -> None:
    import torch

    class Call(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, *inputs: Any) -> Any:
            return call(*inputs)

    examples = tuple(map(torch.from_numpy, feed.values()))
    names = {"input_names": list(feed), "output_names": outputs}
    options = {"dynamic_shapes": (tuple(axes),), "opset_version": 21, "verbose": False}
    exported: Any = torch.onnx.export(Call().eval(), examples, **names, **options)
    onnx.save(exported.model_proto, path, "protobuf")


def _classifier(repository: str, path: Path) -> None:
    from transformers import AutoModelForImageClassification

    net = AutoModelForImageClassification.from_pretrained(repository)
    _export(net, lambda image: net(image).logits, {"image": crops(2)}, ["logits"], [{0: "batch"}], path)


def _minilm(file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), path)


def _smollm2(path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    net = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, attn_implementation="eager")

    def step(ids: Any, *past: Any) -> list[Any]:
        held: Any = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            held.update(keys, values, layer)
        everywhere = torch.arange(past[0].shape[2] + ids.shape[1])
        here = torch.arange(ids.shape[1]) + past[0].shape[2]
        mask = torch.where(everywhere > here[:, None], torch.finfo(torch.float32).min, 0.0)
        logits = net(ids, mask[None, None], here[None], held).logits
        return [logits, *(part for layer in held.layers for part in (layer.keys, layer.values))]

    feed = decoder_feed(np.arange(4)[None], cached=8)
    past = list(feed)[1:]
    outputs = ["logits", *(f"present{name.removeprefix('past')}" for name in past)]
    _export(net, step, feed, outputs, [{1: "tokens"}, *({2: "cached"} for _ in past)], path)


def _static_int8(name: str, form: str, path: Path) -> None:
    """By ONNX Runtime's own quantizer, so that the peers get the files that they are made for."""
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

    class Crops(CalibrationDataReader):
        feeds = iter([{"image": crop[None]} for crop in crops(16)])

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    options = {"per_channel": True, "activation_type": QuantType.QUInt8, "quant_format": QuantFormat[form]}
    quantize_static(path_of(name), path, Crops(), **options)


def _dynamic_int8(name: str, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(path_of(name), path)


def _four_bits(scheme: str, path: Path) -> None:
    onnx.save(sonnx_q.quantize(path_of("smollm2_fp32"), scheme), path, "protobuf")


def _half(name: str, kind: str, path: Path) -> None:
    feed = next(iter(feeds_of(name).values()))
    model = convert_to_mixed_precision(path_of(name), kind, keep_io_types=True, calibration_data=feed)
    onnx.save(model, path, "protobuf")


_BUILDERS: dict[str, Callable[[Path], None]] = {
    "resnet50_fp32": partial(_classifier, "microsoft/resnet-50"),
    "vit_fp32": partial(_classifier, "google/vit-base-patch16-224"),
    "resnet50_qdq": partial(_static_int8, "resnet50_fp32", "QDQ"),
    "resnet50_qlinear": partial(_static_int8, "resnet50_fp32", "QOperator"),
    "minilm_fp32": partial(_minilm, "model.onnx"),
    "minilm_int8": partial(_minilm, "model_quantized.onnx"),
    "smollm2_fp32": _smollm2,
    "smollm2_int4": partial(_four_bits, "int4"),
    "smollm2_nvfp4": partial(_four_bits, "nvfp4"),
    "mobilenet_qdq": partial(_static_int8, "mobilenet_fp32", "QDQ"),
    "deeplab_qdq": partial(_static_int8, "deeplab_fp32", "QDQ"),
    "lstm_int8": partial(_dynamic_int8, "lstm_fp32"),
}
_BUILDERS |= {f"{name}_fp32": partial(kinds.build, kind) for name, kind in kinds.KINDS.items()}
_BUILDERS |= {
    f"{model}_{kind}": partial(_half, f"{model}_fp32", kind)
    for model in ("resnet50", "minilm", "smollm2")
    for kind in ("fp16", "bf16")
}


def path_of(name: str) -> Path:
    if not (path := FOLDER / f"{name}.onnx").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        _BUILDERS[name](unfinished := path.with_suffix(".unfinished"))
        unfinished.replace(path)
    return path


@cache
def _decoder_feeds() -> dict[str, Feed]:
    """The cache is a real one: on noise, the model magnifies every rounding error."""
    (ids,) = passages(SMOLLM2, topics["import"], 1, 129)
    prompt = decoder_feed(ids[:, :128])
    _, *present = sonnx_q.run_model(path_of("smollm2_fp32"), prompt)
    return {"prefill128": prompt, "decode": dict(zip(prompt, [ids[:, 128:], *present], strict=True))}


def feeds_of(name: str) -> dict[str, Feed]:
    """Typical inputs of a model, by a label."""
    if kind := kinds.KINDS.get(name.partition("_")[0]):
        return {"": kind.feed()}
    if name.startswith("minilm"):
        return {f"seq{n}": encoder_feed(passages(MINILM, topics["import"], 1, n)[0]) for n in (16, 128)}
    if name.startswith("smollm2"):
        return _decoder_feeds()
    return {f"batch{n}": {"image": crops(n)} for n in (1, 8)}
