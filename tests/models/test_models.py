import numpy as np
import onnx
import pytest

import sonnx_q
from models import digits, llama, resnet
from sonnx_q import InputError, UnsupportedError
from sonnx_q.tensor import Tensor
from tests.support import run_onnxruntime
from tests.training import check_file, exported, noise
from tests.training import fresh_mode as fresh_mode

LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 50,
    "rms_norm_eps": 1e-5,
}


def test_the_digits_are_learnt_in_every_format():
    training, held_back = digits.load()
    sizes = []
    for name, file in digits.trained_models(training, epochs=4):
        [scores] = sonnx_q.run_model(file, [held_back.images])
        assert np.mean(scores.argmax(1) == held_back.labels) >= 0.95, name
        sizes.append(file.ByteSize())
        if "NVFP4" not in name:
            [theirs] = run_onnxruntime(file, {"image": held_back.images})
            assert np.mean(np.abs(scores - theirs) < 1e-4) > 0.95  # elsewhere a rounding fell the other way
    assert sizes[0] > 3 * sizes[1] > 4.5 * sizes[2]


@pytest.mark.parametrize("weights", [None, "nvfp4"])
def test_llama_writes_from_its_cache_what_it_would_without_one(weights, tmp_path):
    net, prompts = llama.Llama(LLAMA), [[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]]
    net = net.fake_quantize(weights) if weights else net
    onnx.save(llama.export(net), tmp_path / "llama.onnx")
    written = sonnx_q.LanguageModel(tmp_path).generate_batch(prompts, max_tokens=4)
    for ids, generation in zip(prompts, written, strict=True):
        logits = net.forward(Tensor(data=[ids + generation.tokens]), *net.placeholders(seen=0)[1:])[0]
        assert logits.data[0].argmax(1)[4:8].tolist() == generation.tokens


def test_variants_and_incomplete_checkpoints_are_refused():
    with pytest.raises(UnsupportedError, match="rope_scaling"):
        llama.Llama(LLAMA | {"rope_scaling": {"factor": 8}})
    with pytest.raises(InputError, match="the checkpoint has nothing for blocks"):
        llama.from_published(LLAMA, {"model.embed_tokens.weight": np.zeros((50, 32))})


def test_resnet_is_exported():
    net, x = resnet.ResNet((1, 2), (8, 16), bottleneck=True, stem_width=4, classes=3), noise(2, 3, 16, 16)
    file = exported([x], [net.forward(x)], dynamic_axes={x: [0, 2, 3]})
    for other in (noise(1, 3, 9, 20), noise(3, 3, 32, 32)):
        check_file(file, [other], [net.forward(other)])
