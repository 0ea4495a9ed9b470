import numpy as np

from sonnx_q.formats.table import FORMATS
from sonnx_q.quantization.ptq.grid import Grid
from sonnx_q.quantization.ptq.rounding import Gptq, Hessian
from tests.networks import distance, normal


def test_a_weight_moves_halfway_to_the_least_squares_answer_to_the_drift():
    x = normal(0, 2, 500, 70) @ (np.eye(70, dtype=np.float32) + normal(1, 70, 70, scale=0.05))
    weight, answer = normal(2, 2, 70, 5), normal(3, 2, 70, 5)
    hessian = x.swapaxes(1, 2) @ x
    grid = Grid(FORMATS["int8"], 0, x.dtype, True)
    rounded = Gptq(Hessian(1e9, hessian, hessian[:, :0]), [range(70)]).round(
        weight, grid, None, hessian @ answer
    )
    assert distance([rounded.codes * rounded.scales], [weight + answer / 2]) < 0.02
