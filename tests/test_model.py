import gc
import io
import json
import tracemalloc
import zipfile

import numpy as np
import pytest

from sonnx_q import InputError, autograd, layer, model, opt, tensor
from tests.training import fresh_mode as fresh_mode
from tests.training import noise


class Net(model.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.dense = layer.Conv2d(1, 4, 3), layer.BatchNorm2d(4), layer.Linear(2)

    def forward(self, x):
        return self.dense(autograd.flatten(self.norm(self.conv(x))))

    def train_one_batch(self, x, y):
        out = self.forward(x)
        self.optimizer(loss := autograd.softmax_cross_entropy(out, y))
        return out, loss


X, Y = noise(16, 1, 8, 8), tensor.from_numpy(np.arange(16) % 2)


def compiled(net=None):
    net = net or Net()
    net.set_optimizer(opt.SGD(0.05, 0.9))
    net.compile([tensor.PlaceHolder(X.shape)], is_train=True, use_graph=True)
    return net


def test_a_call_trains_or_evaluates():
    net = compiled()
    assert autograd.training
    assert net.norm.running_var.data.tolist() == [1] * 4
    losses = [tensor.to_numpy(net(X, Y)[1])[0] for _ in range(10)]
    assert losses[-1] < losses[0] / 10
    net.eval()
    assert not autograd.training
    assert net(X).data.argmax(1).tolist() == Y.data.tolist()


def test_memory_does_not_grow_from_step_to_step():
    net, held = compiled(), []
    tracemalloc.start()
    try:
        for _ in range(3):
            for _ in range(20):
                net(X, Y)
            gc.collect()  # which also empties the free lists of the interpreter
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[2] - held[1] < 20 * X.memsize() / 4


def test_states_come_back(tmp_path):
    saved, loaded = (compiled(Net().fake_quantize("int4", "int4")) for _ in range(2))
    saved(X, Y)
    saved.save_states(tmp_path / "a.zip", {"epoch": 3, "file": X.as_type(tensor.bfloat16)})
    aux = loaded.load_states(tmp_path / "a.zip")
    assert (int(aux["epoch"]), aux["file"].dtype) == (3, tensor.bfloat16)
    saved.eval()
    np.testing.assert_array_equal(loaded.forward(X).data, saved(X).data)
    with pytest.raises(InputError, match="exists already"):
        saved.save_states(tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        facts = json.loads(archive.read("states_attr.json"))["conv.W"]
        assert facts == {"state_type": 0, "shape": [4, 1, 3, 3], "dtype": 0}
        assert np.load(io.BytesIO(archive.read("tensor_dict.npz")))["conv.W"].shape == (4, 1, 3, 3)
    with pytest.warns(UserWarning, match=r"the model lacks: conv\.quantizer"):
        compiled().load_states(tmp_path / "a.zip")
    with pytest.raises(InputError, match="compile it"):
        Net().load_states(tmp_path / "a.zip")


def test_a_failed_save_leaves_no_file(tmp_path):
    with pytest.raises(InputError, match="cannot write"):
        compiled().save_states(tmp_path / "a.zip", {"objects": np.array([{}])})
    assert not list(tmp_path.iterdir())


def test_pickles_and_other_files_are_refused(tmp_path):
    arrays = io.BytesIO()
    np.savez(arrays, note=np.array([{}]))
    with zipfile.ZipFile(tmp_path / "pickled.zip", "w") as archive:
        archive.writestr("tensor_dict.npz", arrays.getvalue())
        archive.writestr("states_attr.json", json.dumps({"note": {"state_type": 1, "dtype": 0}}))
    (tmp_path / "text.zip").write_text("hello")
    for name, message in {
        "pickled": "allow_pickle=False",
        "text": "not a checkpoint",
        "gone": "cannot read",
    }.items():
        with pytest.raises(InputError, match=message):
            compiled().load_states(tmp_path / f"{name}.zip")
