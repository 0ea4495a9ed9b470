import io
import json
import pickle
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from sonnx_q import autograd, device, layer, model, opt, sonnx, tensor
from tests.training import fresh_mode as fresh_mode
from tests.training import noise, parameter

ROOT = Path(__file__).parents[1]


class Net(model.Model):
    """It has every kind of state, and a layer that only some batches reach."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = layer.Conv2d(4, 3), layer.BatchNorm2d()
        self.rare, self.dense = layer.Linear(16), layer.Linear(2)

    def forward(self, x, is_rare=True):
        y = autograd.dropout(autograd.flatten(self.norm(self.conv(x))))
        return self.dense(self.rare(y) if is_rare else y)

    def train_one_batch(self, number):
        y = self.forward(noise(8, 1, 4, 4), number % 3 == 0)
        self.optimizer(autograd.softmax_cross_entropy(y, np.arange(8) % 2))


def started(optimizer=None):
    net = Net().fake_quantize("int8", "int8")
    net.set_optimizer(
        optimizer or opt.AdamW(opt.WarmUp(opt.CosineDecay(0.1, 5), 2), clip_norm=1, accumulate=3)
    )
    net.compile([tensor.Tensor((8, 1, 4, 4))])
    return net


def values_of(net):
    return {name: x.data.tobytes() for name, x in net.get_states().items()}


def train_until_killed(folder):
    device.get_default_device().SetRandSeed(0)
    net = started()
    for number in range(8):
        net(number)
        net.save_states(f"{folder}/{number}.zip", {"batches": number + 1})
    # The kill comes while the next file is half written.
    np.lib.format.write_array = lambda *_, **__: signal.raise_signal(signal.SIGKILL)
    net.save_states(f"{folder}/8.zip")


def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    script = f"from tests.test_resuming import train_until_killed; train_until_killed({str(tmp_path)!r})"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    whole = started()
    for number in range(15):
        whole(number)
    files = sorted(tmp_path.glob("*.zip"))
    assert len(files) == 8
    for path in files:
        resumed = started()
        for number in range(int(resumed.load_states(path)["batches"]), 15):
            resumed(number)
        assert values_of(resumed) == values_of(whole), path.name


def test_singa_passes_over_what_resuming_needs(tmp_path):
    """It fails on any third member of the zip, and takes the arrays of state types 0 and 1."""
    (net := started())(0)
    net.save_states(tmp_path / "a.zip", {"epoch": 1})
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert sorted(archive.namelist()) == ["states_attr.json", "tensor_dict.npz"]
        facts = json.loads(archive.read("states_attr.json"))
        names = np.load(io.BytesIO(archive.read("tensor_dict.npz"))).files
    taken = [{name for name in names if facts[name]["state_type"] == kind} for kind in (0, 1)]
    assert taken == [net.get_states().keys(), {"epoch"}]


def test_settings_resume_unless_the_program_starts_with_others(tmp_path):
    (net := started(opt.SGD(0.5)))(0)
    net.optimizer.lr = opt.WarmUp(opt.ExponentialDecay(0.25, 1, 0.5), 0)
    net.save_states(path := tmp_path / "a.zip")
    (same := started(opt.SGD(0.5))).load_states(path)
    assert float(same.optimizer.lr_value) == 0.125
    with pytest.warns(UserWarning, match="resumes with its own lr, 2"):
        (other := started(opt.SGD(2))).load_states(path)
    assert (float(other.optimizer.lr_value), int(other.optimizer.step_counter)) == (2, 1)
    with pytest.warns(UserWarning, match="state of SGD, which Adam cannot take"):
        started(opt.Adam()).load_states(path)
    fresh = started(opt.SGD(2))
    random = device.get_default_device().random.bit_generator.state
    fresh.load_states(path, resume=False)
    assert (values_of(fresh), int(fresh.optimizer.step_counter)) == (values_of(net), 0)
    assert device.get_default_device().random.bit_generator.state == random


def test_frozen_weights_can_be_left_out(tmp_path):
    def with_frozen_base(seed):
        device.get_default_device().SetRandSeed(seed)
        net = started(opt.Adam())
        net.conv.W.requires_grad = net.dense.W.stores_grad = False
        return net

    (net := with_frozen_base(0))(0)
    net.save_states(path := tmp_path / "a.zip", frozen=False)
    with zipfile.ZipFile(path) as archive:
        assert net.get_states().keys() - json.loads(archive.read("states_attr.json")).keys() == {
            "conv.W",
            "dense.W",
        }
    (resumed := with_frozen_base(0)).load_states(path)
    assert values_of(resumed) == values_of(net)
    with pytest.warns(UserWarning, match=r"other values than the model's: conv\.W, dense\.W"):
        with_frozen_base(1).load_states(path)


def test_an_imported_model_resumes_with_its_random_operators(tmp_path):
    file = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[4, 2] x) => (float[4, 2] y)
        <float[2] a = {1, 2}, float[2] b = {3, 4}, float half = {0.5}, bool on = {1}>
        { n = RandomNormalLike(x) p = Mul(n, a) q = Add(p, b) y = Dropout(q, half, on) }""")

    def train(net):
        net.train()
        for _ in range(3):
            net.sgd(autograd.mse_loss(net.forward(x := noise(4, 2))[0], x))

    whole, resumed = (sonnx.SONNXModel(file, freeze="b") for _ in range(2))
    whole.sgd, resumed.sgd = opt.SGD(0.01, 0.9), opt.SGD(0.01, 0.9)
    train(whole)
    whole.save_states(tmp_path / "a.zip", frozen=False)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert json.loads(archive.read("states_attr.json")).keys() & {"a", "b"} == {"a"}
    train(whole)
    resumed.load_states(tmp_path / "a.zip")
    train(resumed)
    assert values_of(resumed) == values_of(whole)


def test_an_optimizer_of_the_first_release_unpickles_and_accumulates_nothing():
    optimizer, w = opt.SGD(1, momentum=0.5), parameter([0.0])
    for name in "_sums", "_clip_norm", "_accumulate":
        delattr(optimizer, name)
    optimizer = pickle.loads(pickle.dumps(optimizer, 0).replace(b"sonnx_q.opt.rules", b"sonnx_q.opt"))
    optimizer.update(w, tensor.ones((1,)))
    assert (float(w), optimizer.get_states().keys()) == (-1, {"step_counter", "moments"})
