"""What the tests of the framework share."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import sonnx_q
from sonnx_q import autograd, device
from sonnx_q.tensor import Tensor
from tests.support import run_onnxruntime


@pytest.fixture(autouse=True)
def fresh_mode():
    """Import this into a test module: the training flag and the random numbers belong to the process."""
    device.get_default_device().SetRandSeed(0)
    yield
    autograd.training = False


def noise(*shape, name=None):
    return Tensor(shape, name=name).gaussian(0, 1)


def parameter(values):
    return Tensor(data=values, stores_grad=True)


def exported(inputs, outputs, **options):
    model = sonnx_q.to_onnx(inputs, outputs, **options)
    onnx.checker.check_model(model, full_check=True)
    return model


def check_file(model, inputs, outputs, engines=(run_onnxruntime, sonnx_q.run_model), atol=1e-5):
    """The file gives `outputs` for `inputs`."""
    feed = {port.name: x.data for port, x in zip(model.graph.input, inputs, strict=True)}
    for engine in engines:
        for got, y in zip(engine(model, feed), outputs, strict=True):
            np.testing.assert_allclose(got, y.data, 1e-5, atol, strict=True)


def weights_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def sizes_of(port):
    return [size.dim_param or size.dim_value for size in port.type.tensor_type.shape.dim]


def check_gradients(compute, parameters):
    """Hold `backward` to a central difference along a random direction, for each parameter in float64."""
    autograd.training = True
    for x in parameters:
        x.to_type(np.float64)
    rng, y = np.random.default_rng(0), compute()
    dy = rng.normal(size=y.shape)
    gradients = autograd.gradients(y, dy)
    for x in parameters:
        start, direction, totals = x.data, rng.normal(size=x.shape), []
        for step in (1e-6, -1e-6):
            x.data = start + step * direction
            totals.append((compute().data * dy).sum())
        x.data = start
        assert gradients[id(x)].shape == x.shape
        slope = (gradients[id(x)].data * direction).sum()
        assert slope == pytest.approx((totals[0] - totals[1]) / 2e-6, rel=1e-5, abs=1e-7), x.name
