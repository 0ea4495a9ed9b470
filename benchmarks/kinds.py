"""Models of the other kinds that people run on a CPU, each with a typical input.

Those without a publisher's name have random weights, which is enough to time them and to compare engines.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.inputs import Feed, crops


class Kind(NamedTuple):
    network: Callable[[], Any]
    """A PyTorch module, or the hub's repository and file."""
    feed: Callable[[], Feed]


def _noise(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _untrained(name: str, **settings: Any) -> Any:
    """Its batch norms get the statistics of real pictures, or else the activations would die out."""
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    net = kind(kind.config_class(**settings)).train()
    for norm in (x for x in net.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        norm.momentum = None  # a plain mean over the batches seen
    net(torch.from_numpy(crops(4)))
    return net


def _published(repository: str) -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(repository, dtype="float32")


def _recurrent(name: str) -> Any:
    import torch

    torch.manual_seed(0)
    return getattr(torch.nn, name)(80, 320, num_layers=3, bidirectional=True)


def _image() -> Feed:
    return {"image": crops(1)}


def _frames() -> Feed:
    return {"frames": _noise(150, 1, 80)}


def _phonemes() -> Feed:
    """The first and the last scale are those of the noise, which would make each run differ."""
    ids = np.arange(48)[None] * 7 % 25 + 14
    return {"input": ids, "input_lengths": np.array([48]), "scales": np.array([0, 1, 0], np.float32)}


KINDS = {
    "mobilenet": Kind(lambda: _untrained("MobileNetV2ForImageClassification", num_labels=1000), _image),
    "convnext": Kind(lambda: _untrained("ConvNextForImageClassification", num_labels=1000), _image),
    "segformer": Kind(lambda: _untrained("SegformerForSemanticSegmentation", num_labels=150), _image),
    "deeplab": Kind(lambda: _untrained("MobileNetV2ForSemanticSegmentation", num_labels=21), _image),
    "lstm": Kind(lambda: _recurrent("LSTM"), _frames),
    "gru": Kind(lambda: _recurrent("GRU"), _frames),
    "whisper": Kind(lambda: _published("openai/whisper-tiny").encoder, lambda: {"mel": _noise(1, 80, 3000)}),
    "wav2vec2": Kind(lambda: _published("facebook/wav2vec2-base-960h"), lambda: {"audio": _noise(1, 32000)}),
    "piper": Kind(lambda: ("rhasspy/piper-voices", "en/en_GB/cori/high/en_GB-cori-high.onnx"), _phonemes),
}


def build(kind: Kind, path: Path) -> None:
    """By PyTorch's older exporter, from which most published files come."""
    import torch
    from huggingface_hub import hf_hub_download

    if isinstance(net := kind.network(), tuple):
        path.write_bytes(Path(hf_hub_download(*net)).read_bytes())
        return
    feed = kind.feed()
    examples = tuple(map(torch.from_numpy, feed.values()))
    torch.onnx.export(net.eval(), examples, path, input_names=list(feed), dynamo=False, opset_version=17)
