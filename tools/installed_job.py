"""What check_packaging.py runs in each environment: train, export with Q/DQ, and run, with no extra."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

import sonnx_q
from sonnx_q import autograd, layer, model, opt, tensor
from sonnx_q.tensor import Tensor


class Classifier(model.Model):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.scores = layer.Linear(32), layer.Linear(2)

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(autograd.relu(self.hidden(x)))

    def train_one_batch(self, x: Tensor, labels: Tensor) -> None:
        self.optimizer(autograd.softmax_cross_entropy(self.forward(x), labels))


def main() -> None:
    package = Path(sonnx_q.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
    for name in ("py.typed", "_native.pyi"):
        assert (package / name).is_file(), f"{name} was not installed"

    points = np.random.default_rng(0).standard_normal((256, 2)).astype(np.float32)
    labels = (points.prod(1) > 0).astype(np.int32)
    x, net = tensor.from_numpy(points), Classifier()
    net.set_optimizer(opt.Adam(0.02))
    net.fake_quantize("int8", "int8").train()
    for _ in range(150):
        net(x, tensor.from_numpy(labels))
    net.eval()
    exported = sonnx_q.to_onnx([x], [net(x)])
    assert {"QuantizeLinear", "DequantizeLinear"} <= {node.op_type for node in exported.graph.node}
    onnx.save(exported, "classifier.onnx")

    accuracy = np.mean(sonnx_q.prepare("classifier.onnx").run([points])[0].argmax(1) == labels)
    assert accuracy > 0.9, f"the accuracy is {accuracy}"
    subprocess.run(
        [Path(sys.executable).with_name("sonnx-q"), "inspect", "classifier.onnx"],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    used = (f"{name} {version(name)}" for name in ("numpy", "onnx", "ml_dtypes", "onnx-ir", "rich", "typer"))
    print(f"accuracy {accuracy:.3f} with {', '.join(used)}")


if __name__ == "__main__":
    main()
