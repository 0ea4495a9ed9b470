import itertools
import tracemalloc

import numpy as np
import pytest

import sonnx_q
from sonnx_q import InputError, UnsupportedError, autograd, tensor
from tests.training import check_gradients, noise, parameter
from tests.training import fresh_mode as fresh_mode


def softmax(x):
    weights = np.exp(np.asarray(x, np.float64))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("temperature", [1, 2.5])
@pytest.mark.parametrize("mask", [None, [[1, 0, 1], [0, 2, 1]]])
def test_kl_follows_its_formula(temperature, mask):
    x, t = parameter(noise(2, 3, 30_000)), noise(2, 3, 30_000)
    p, q = softmax(t.data / temperature), softmax(x.data / temperature)
    expected = temperature**2 * np.average((p * np.log(p / q)).sum(-1), weights=mask)
    np.testing.assert_allclose(autograd.kl_divergence(x, t, temperature, mask).data, [expected], 1e-5)
    check_gradients(lambda: autograd.kl_divergence(x, t, temperature, mask), [x])


def test_kl_takes_extreme_logits_and_trains_no_teacher():
    autograd.training = True
    x = parameter([[1000, 1000, 1000, -np.inf], [np.nan] * 4])
    t = parameter([[0, 0, -np.inf, -np.inf], [np.nan] * 4])
    loss = autograd.kl_divergence(x, t, mask=[True, False])
    [(trained, gradient)] = autograd.backward(loss)
    assert trained is x
    assert float(loss) == pytest.approx(np.log(1.5))
    np.testing.assert_allclose(gradient.data, [[-1 / 6, -1 / 6, 1 / 3, 0], [0] * 4], 1e-6)


def test_kl_needs_little_more_memory_than_its_gradient():
    autograd.training = True
    x, t = parameter(noise(64, 50_000)), noise(64, 50_000)
    tracemalloc.start()
    try:
        list(autograd.backward(autograd.kl_divergence(x, t, 2)))
        assert tracemalloc.get_traced_memory()[1] < 1.2 * x.memsize()
    finally:
        tracemalloc.stop()


def by_every_path(logits, labels, blank):
    p = softmax(logits)
    return -np.log(
        sum(
            p[range(len(p)), path].prod()
            for path in itertools.product(range(p.shape[1]), repeat=len(p))
            if [label for label, _ in itertools.groupby(path) if label != blank] == labels
        )
    )


@pytest.mark.parametrize(("blank", "a", "b"), [(0, 1, 2), (-1, 0, 1)])
def test_ctc_sums_over_every_alignment(blank, a, b):
    x, labels, frames = parameter(noise(5, 5, 3)), [[a, b, a], [b, b], [], [a], [a, a, a]], [5, 4, 3, 1, 5]
    expected = np.mean(
        [
            by_every_path(logits[:count], row, blank % 3) / max(len(row), 1)
            for logits, row, count in zip(x.data, labels, frames, strict=True)
        ]
    )
    padded = tensor.from_numpy(np.array([(row + [-1] * 3)[:3] for row in labels]))
    for t, lengths in (labels, None), (padded, list(map(len, labels))):
        np.testing.assert_allclose(autograd.ctc_loss(x, t, frames, lengths, blank).data, [expected], 1e-6)
    check_gradients(lambda: autograd.ctc_loss(x, labels, frames, blank=blank), [x])


def test_ctc_does_not_underflow():
    """Of even classes, each of the T (T + 1) / 2 alignments of one label has the same probability."""
    loss = autograd.ctc_loss(tensor.zeros((1, 500, 100)), [[7]])
    assert float(loss) == pytest.approx(500 * np.log(100) - np.log(500 * 501 / 2))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x: autograd.kl_divergence(x, x[0]), r"teacher's logits have shape \(2, 3\)"),
        (lambda x: autograd.kl_divergence(x, x, 0), "temperature is 0"),
        (lambda x: autograd.kl_divergence(x, x, mask=[[0, 0]]), "not all are 0"),
        (lambda x: autograd.kl_divergence(x, x, mask=[1]), "mask has shape"),
        (lambda x: autograd.ctc_loss(x[0], [[1]]), "batch, frames, classes"),
        (lambda x: autograd.ctc_loss(x, [1]), "a sequence of labels for each"),
        (lambda x: autograd.ctc_loss(x, [[0]]), "label 0 of sample 0 is the blank"),
        (lambda x: autograd.ctc_loss(x, [[1, 1]]), "need 3 frames, and it has 2"),
        (lambda x: autograd.ctc_loss(x, [[1]], [3]), r"input_lengths is \[3\]"),
    ],
)
def test_bad_operands(loss, message):
    with pytest.raises(InputError, match=message):
        loss(noise(1, 2, 3))


def test_export_names_a_loss_that_onnx_lacks():
    with pytest.raises(UnsupportedError, match="ONNX has no CTCLoss"):
        sonnx_q.to_onnx([x := noise(1, 2, 3)], [autograd.ctc_loss(x, [[1]])])
