"""Our Llama and ResNet load the checkpoints of Transformers, and compute what PyTorch does."""

import numpy as np
import pytest
import torch
import transformers

from models import llama, resnet
from sonnx_q.tensor import Tensor
from tests.models.test_models import LLAMA
from tests.training import fresh_mode as fresh_mode
from tests.training import noise


@pytest.mark.parametrize("family", ["llama", "resnet"])
def test_published_checkpoints_give_what_pytorch_gives(family):
    torch.manual_seed(0)
    if family == "llama":
        theirs, x = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)), Tensor(data=[[3, 1, 4]])
    else:
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 2])
        theirs, x = transformers.ResNetForImageClassification(config), noise(2, 3, 32, 32)
    weights = {name: w.numpy() for name, w in theirs.state_dict().items()}
    ours = {"llama": llama, "resnet": resnet}[family].from_published(theirs.config.to_dict(), weights)
    y = ours(x, *ours.placeholders(seen=0)[1:])[0] if family == "llama" else ours(x)
    np.testing.assert_allclose(y.data, theirs.eval()(torch.from_numpy(x.data)).logits.detach(), atol=1e-5)
