import numpy as np
import pytest

from tests.ops.cases import Case, check_against_onnxruntime, check_refused, normal, table

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def network(op_type, lengths=(4, 2, 1), direction="forward", hidden_size=2, **attributes):
    count, width, lstm = 1 + (direction == "bidirectional"), GATES[op_type] * 2, op_type == "LSTM"
    weights = normal(count, width, 5) / 2, normal(count, width, 2) / 2, normal(count, 2 * width) / 2
    states = [normal(count, 3, 2, seed=1), *[normal(count, 3, 2, seed=2), normal(count, 6)] * lstm]
    attributes |= {"direction": direction, "hidden_size": hidden_size}
    return Case(
        op_type, normal(4, 3, 5), *weights, np.int32(lengths), *states, outputs=2 + lstm, **attributes
    )


@table(
    *(network(name, direction=way) for name in GATES for way in ("forward", "reverse", "bidirectional")),
    *(network(name, lengths=(3, 0, 2), opset=7) for name in GATES),
    *(network(name, clip=0.4) for name in GATES),
    network("GRU", linear_before_reset=1),
    network("LSTM", input_forget=1),
    network(
        "LSTM",
        activations=["HardSigmoid", "Tanh", "LeakyRelu"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
    network(
        "GRU", activations=["Affine", "ScaledTanh"], activation_alpha=[0.3, 1.5], activation_beta=[0.4, 0.7]
    ),
    network("RNN", direction="bidirectional", activations=["Relu", "Softsign"]),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (network("RNN", lengths=(5, 1, 1)), "length 5"),
        (network("GRU", hidden_size=3), "W has shape"),
        (network("GRU", direction="both"), "direction"),
        (network("LSTM", activations=["Tanh"]), "1 activations"),
        (network("RNN", activations=["Gelu"]), "activation is 'Gelu'"),
    ],
    ids=str,
)
def test_refuses(case, message):
    check_refused(case, message)
