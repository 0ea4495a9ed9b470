"""Llama, with published weights: export it with NVFP4 weights and a key/value cache, and chat from the file.

usage: python -m models.llama [PROMPT] [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--file FILE]
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import sonnx_q
from models import published
from sonnx_q import autograd, layer, model
from sonnx_q.cli.generating import chat
from sonnx_q.tensor import Tensor

Config = Mapping[str, Any]


def _cache_shape(config: Config, seen: int) -> tuple[int, int, int, int]:
    heads = config["num_attention_heads"]
    return 1, config.get("num_key_value_heads") or heads, seen, config["hidden_size"] // heads


def _projection(features: int) -> layer.Linear:
    return layer.Linear(features, bias=False)


class Attention(layer.MultiHeadAttention):
    def forward(  # type: ignore[override]
        self, x: Tensor, angles: tuple[Tensor, Tensor], keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The result, and the cache with this step's keys and values added."""
        q, k, v = (self.split_heads(project(x)) for project in (self.query, self.key, self.value))
        keys, values = autograd.cat([keys, _rotated(k, *angles)], 2), autograd.cat([values, v], 2)
        attended = autograd.attention(_rotated(q, *angles), keys, values, is_causal=True)
        return self.output(self.join_heads(attended)), keys, values


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + autograd.cat([-x[..., half:], x[..., :half]], -1) * sin


class Block(layer.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, heads, epsilon = config["hidden_size"], config["num_attention_heads"], config["rms_norm_eps"]
        self.attention_norm, self.mlp_norm = layer.RMSNorm(width, epsilon), layer.RMSNorm(width, epsilon)
        self.attention = Attention(width, heads, config.get("num_key_value_heads"), bias=False)
        self.gate, self.up = (
            _projection(config["intermediate_size"]),
            _projection(config["intermediate_size"]),
        )
        self.down = _projection(width)

    def forward(self, x: Tensor, *angles_and_cache: Any) -> tuple[Tensor, Tensor, Tensor]:
        attended, keys, values = self.attention(self.attention_norm(x), *angles_and_cache)
        x = x + attended
        normal = self.mlp_norm(x)
        return x + self.down(autograd.silu(self.gate(normal)) * self.up(normal)), keys, values


class Llama(model.Model):
    """From token ids and each block's cached keys and values, to logits and the longer cache."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        rope = config.get("rope_parameters") or config
        self.config, size = config, _cache_shape(config, 0)[3]
        published.require(config, model_type="llama", hidden_act="silu", attention_bias=False, mlp_bias=False)
        published.require({**config, **rope}, rope_scaling=None, rope_type="default", head_dim=size)
        self.frequencies = np.tile(rope.get("rope_theta", 1e4) ** -(np.arange(0, size, 2) / size), 2)
        self.embedding = layer.Embedding(config["vocab_size"], config["hidden_size"])
        self.blocks = [Block(config) for _ in range(config["num_hidden_layers"])]
        self.norm = layer.RMSNorm(epsilon=config["rms_norm_eps"])
        self.head = _projection(config["vocab_size"])

    def forward(self, ids: Tensor, *cache: Tensor) -> list[Tensor]:
        seen, new = autograd.shape(cache[0])[2], autograd.shape(ids)[1]
        turns = autograd.arange(seen, seen + new)[:, None] * self.frequencies
        x, angles, longer = self.embedding(ids), (autograd.cos(turns), autograd.sin(turns)), []
        for block, keys, values in zip(self.blocks, cache[0::2], cache[1::2], strict=True):
            x, *pair = block(x, angles, keys, values)
            longer += pair
        return [self.head(self.norm(x)), *longer]

    def placeholders(self, new: int = 2, seen: int = 3) -> list[Tensor]:
        shape = _cache_shape(self.config, seen)
        names = [f"past_{kind}_{i}" for i in range(len(self.blocks)) for kind in ("keys", "values")]
        return [Tensor((1, new), dtype=np.int64, name="input_ids"), *(Tensor(shape, name=n) for n in names)]


_RENAMED = {
    r"model\.embed_tokens\.weight": "embedding.W",
    r"model\.layers": "blocks",
    r"self_attn\.q": "attention.query",
    r"self_attn\.k": "attention.key",
    r"self_attn\.v": "attention.value",
    r"self_attn\.o": "attention.output",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "mlp_norm",
    r"(model|mlp)\.": "",
    r"norm\.weight": "norm.scale",
    r"_proj\.weight": ".W",
    r"lm_head\.weight": "head.W",
}


def from_published(config: Config, weights: Mapping[str, NDArray[Any]]) -> Llama:
    net = Llama(config)
    net.compile(net.placeholders(), is_train=False)
    tied = (
        {"lm_head.weight": weights["model.embed_tokens.weight"]} if config.get("tie_word_embeddings") else {}
    )
    transposed = {
        n: w.T if n.endswith(("proj.weight", "head.weight")) else w for n, w in {**tied, **weights}.items()
    }
    published.assign(net, transposed, _RENAMED)
    return net


def export(net: Llama) -> onnx.ModelProto:
    ids, *cache = inputs = net.placeholders()
    logits, *longer = outputs = net.forward(*inputs)
    logits.name = "logits"
    for past, present in zip(cache, longer, strict=True):
        present.name = str(past.name).replace("past", "present")
    axes = (
        {x: {0: "batch", 1: "new"} for x in (ids, logits)}
        | {x: {0: "batch", 2: "seen"} for x in cache}
        | {x: {0: "batch", 2: "total"} for x in longer}
    )
    return sonnx_q.to_onnx(inputs, outputs, "llama", axes)


def _answer(folder: str, prompt: str, most_tokens: int) -> None:
    messages = [{"role": "user", "content": prompt}]
    for text in sonnx_q.LanguageModel(folder).generate(messages, max_tokens=most_tokens):
        print(text, end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", help="answer this and stop, instead of reading prompts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a folder")
    parser.add_argument("--file", type=Path, help="the ONNX file, which is written unless it exists")
    parser.add_argument("--tokens", type=int, default=200, help="the most tokens in one answer")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        file = arguments.file or Path(scratch, "llama_nvfp4.onnx")
        if not file.exists():
            print(f"Exporting {arguments.model} with NVFP4 weights", file=sys.stderr)
            net = from_published(published.config(arguments.model), published.weights(arguments.model))
            onnx.save(export(net.fake_quantize("nvfp4")), file)
        Path(scratch, "model.onnx").symlink_to(file.resolve())
        for path in published.settings(arguments.model):
            shutil.copy(path, scratch)
        if arguments.prompt:
            _answer(scratch, arguments.prompt, arguments.tokens)
        else:
            chat(scratch, None, None, "exact", None, {"max_tokens": arguments.tokens})


if __name__ == "__main__":
    main()
