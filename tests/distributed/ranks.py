"""What each of two ranks runs: `python -m tests.distributed.ranks NAME FOLDER`."""

import gc
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from sonnx_q import InputError, autograd, device, layer, model, opt, tensor
from sonnx_q.kernels.cores import default_threads, usable_cores
from sonnx_q.opt.ranks import world
from tests.test_resuming import started, values_of
from tests.training import noise, parameter

X = np.random.default_rng(0).standard_normal((6, 2, 8, 5), np.float32)  # steps, ranks, samples, features
LABELS = np.arange(8) % 3


def seed(number):
    device.get_default_device().SetRandSeed(number)


def check_alike(item):
    first, *others = world().gather(item)
    assert all(other == first for other in others)


def check_close(states, expected):
    check_alike({name: x.data.tobytes() for name, x in states.items()})
    for name, x in expected.items():
        np.testing.assert_allclose(states[name].data, x.data, atol=1e-5, rtol=0, err_msg=name)


class Net(model.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.heads = layer.Linear(7), [layer.Linear(3), layer.Linear(3)]

    def forward(self, x, head=None):
        y = autograd.tanh(self.hidden(x))
        return self.heads[0](y) + self.heads[1](y) if head is None else self.heads[head](y)

    def loss(self, x, head=None):
        return autograd.softmax_cross_entropy(
            self.forward(tensor.Tensor(data=x), head), np.resize(LABELS, len(x))
        )


def compiled(optimizer, random_seed=0):
    seed(random_seed)
    net = Net()
    net.compile([tensor.Tensor((1, 5))])
    net.set_optimizer(optimizer)
    return net


def two_ranks_equal_one_process_with_both_halves(rank, folder):
    for make in lambda: opt.SGD(0.1, 0.9), lambda: opt.AdamW(0.01, clip_norm=0.5, accumulate=2):
        alone, net = compiled(make()), compiled(opt.DistOpt(make(), buffSize=8), rank)
        for x in X:
            both = tensor.Tensor(data=x.reshape(16, 5))
            alone.optimizer(autograd.softmax_cross_entropy(alone.forward(both), np.tile(LABELS, 2)))
            before = world().bytes_given
            net.optimizer.backward_and_update(net.loss(x[rank]), threshold=25)
            weights = sum(x.memsize() for x in net.get_params().values())
            assert world().bytes_given - before == (0 if net.optimizer.opt._batches else weights)
        check_close(net.get_states(), alone.get_states())


def ranks_may_reach_different_parameters(rank, folder):
    alone, net = compiled(opt.Adam(0.01)), compiled(opt.DistOpt(opt.Adam(0.01)), rank)
    for x, heads in zip(X, [(0, 1), (1, 0), (0, 0), (1, 1), (None, 0), (0, 1)], strict=True):
        alone.optimizer((alone.loss(x[0], heads[0]) + alone.loss(x[1], heads[1])) / 2)
        net.optimizer(net.loss(x[rank], heads[rank]))
    check_close(net.get_states(), alone.get_states())


def parameters_of_one_name_and_shape_are_told_apart(rank, folder):
    optimizer, loose, layers = opt.DistOpt(opt.SGD(1)), [parameter([0.0]), parameter([0.0])], []
    for _ in range(2):
        layers.append(layer.Linear(1, bias=False))
        layers[-1](tensor.ones((1, 1)))
        layers[-1].W.set_value(0)
    optimizer((loose[rank] + layers[rank](tensor.ones((1, 1)))) * (2 + 4 * rank))
    assert [float(x) for x in (*loose, *(x.W for x in layers))] == [-1, -3, -1, -3]


def different_models_are_refused(rank, folder):
    with pytest.raises(InputError, match=r"rank 1 has float32\[2\] where another has float32\[1\]"):
        opt.DistOpt()(tensor.sum(tensor.Tensor((1 + rank,), stores_grad=True, name="odd")))
    with pytest.raises(InputError, match="rank 0 has nothing where"):
        opt.DistOpt()(tensor.sum(tensor.Tensor((1,), stores_grad=True, name=f"only {rank}")))


def layers_may_be_made_lazily_and_on_one_rank_first(rank, folder):
    seed(rank)
    net, optimizer = Net(), opt.DistOpt(opt.Adam(0.01))
    seed(0)
    (alone := Net()).set_optimizer(opt.Adam(0.01))
    alone.optimizer(alone.loss(X[0, 0], 0))
    seed(rank)
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer(net.loss(X[0, rank], 0))
        check_close(net.get_states(), alone.get_states())
        for x, heads in zip(X[1:], [(0, 1), (0, 1), (1, 0), (1, 1), (0, 1)], strict=True):
            optimizer(net.loss(x[rank], heads[rank]))
    assert ["other weights than the job's" in str(x.message) for x in caught] == [True]
    check_alike(values_of(net))


def one_rank_may_load_for_all(rank, folder):
    alone, net = compiled(opt.Adam(0.01), 5), compiled(opt.DistOpt(opt.Adam(0.01)))
    alone.optimizer(alone.loss(X[0, 0]))
    if rank == 1:
        alone.save_states(folder / "alone.zip")
        net.load_states(folder / "alone.zip")
    alone.optimizer(alone.loss(X[1, 1]))
    with warnings.catch_warnings(action="ignore"):
        net.optimizer(net.loss(X[1, rank]))
    check_close(net.get_states(), alone.get_states())


def ranges_and_statistics_are_shared(rank, folder):
    class Normalized(model.Model):
        def __init__(self):
            self.norm, self.dense = layer.BatchNorm2d(momentum=1), layer.Linear(1)

        def forward(self, x):
            return tensor.sum(self.norm(x)) + tensor.sum(self.dense(x))

    net = Normalized().fake_quantize("int8", "int8")
    net.set_optimizer(opt.DistOpt())
    net.compile([tensor.Tensor((2, 1, 1, 1))])
    net.optimizer(net.forward(tensor.Tensor(data=[[-1.0, 5.0], [-3.0, 1.0]][rank]).reshape([2, 1, 1, 1])))
    assert net.dense.quantizer.range.data.tolist() == [-3, 5]
    assert float(net.dense.quantizer.scale) == pytest.approx(5 / 127)
    assert (float(net.norm.running_mean), float(net.norm.running_var)) == (0.5, 13)


def ranks_share_cores_but_not_dropout_masks(rank, folder):
    optimizer = opt.DistOpt()
    assert (optimizer.world_size, optimizer.global_rank, optimizer.local_rank) == (2, rank, rank)
    assert default_threads() <= max(1, len(usable_cores()) // 2)
    assert (world().mean(rank), world().mean(rank, weight=1 + 2 * rank)) == (0.5, 0.75)
    seed(0)
    first, second = world().gather(autograd.dropout(tensor.ones((1000,))).data)
    assert 0.4 < (first == second).mean() < 0.6


def updates_send_what_singa_s_do(rank, folder):
    slopes = np.array([[4, 0.25, -1, 1 + 2**-12], [0.5, 0.25, 3, 200]], np.float32)

    def after(steps, form, **options):
        a, b, optimizer = parameter([0.0, 0.0]), parameter([0.0, 0.0]), opt.DistOpt(opt.SGD(2))
        for _ in range(steps):
            getattr(optimizer, form)(tensor.sum(autograd.cat([a, b]) * slopes[rank]), **options)
        return (-np.concatenate([a.data, b.data])).tolist()

    assert after(1, "backward_and_update") == slopes.sum(0).tolist()
    assert after(1, "backward_and_update_half") == [4.5, 0.5, 2, 201]
    assert after(1, "backward_and_update_half", clipping=True, clip_Value=2) == [2.5, 0.5, 1, 3]
    assert after(2, "backward_and_sparse_update", spars=1, corr=False)[:3] == [8, 0, 4]
    assert after(2, "backward_and_sparse_update", spars=1)[:3] == [9, 0, 4]
    assert after(1, "backward_and_sparse_update", spars=0.5, topK=True)[:3] == [4, 0, 3]
    assert after(1, "backward_and_partial_update", threshold=1) == [4.5, 0.5, *(2 * slopes[rank, 2:])]
    assert after(2, "backward_and_partial_update", threshold=1)[:3] == [4.5 + 2 * slopes[rank, 0], 1, 4]


def tensors_are_summed_by_hand(rank, folder):
    optimizer, a, b = opt.DistOpt(opt.SGD(1)), parameter([0.0, 0.0]), parameter([0.0, 0.0])
    for x, gradient in autograd.backward(tensor.sum((a + b) * (1 + 2 * rank))):
        optimizer.fused_all_reduce([gradient.data], send=False)
        optimizer.fused_all_reduce([gradient.data])
        optimizer.wait()
        optimizer.update(x, gradient)
    assert [*a.data, *b.data] == [-2] * 4
    optimizer.all_reduce(counts := tensor.from_numpy(np.array([2**24 + rank])))
    optimizer.all_reduce_half(halves := np.full(3, rank + 0.25, np.float32))
    optimizer.sparsification(large := np.float32([1, 2]), rest := np.float32([0, rank]), 2.5, False)
    assert (int(counts), [*halves], [*large], [*rest]) == (2**25 + 1, [1.5] * 3, [0, 3], [1, 2 - 2 * rank])
    with pytest.raises(InputError, match="too large for float16"):
        optimizer.all_reduce_half(np.float32([40_000]))
    with pytest.raises(InputError, match=r"different tensors: float32\[1\]; float32\[2\]"):
        optimizer.all_reduce(np.zeros(1 + rank, np.float32))


UPDATES = {
    "plain": lambda optimizer, loss: optimizer(loss),
    "sparse": lambda optimizer, loss: optimizer.backward_and_sparse_update(loss, 50, 0.1, topK=True),
    "partial": lambda optimizer, loss: optimizer.backward_and_partial_update(loss, 50),
}


def trained(rank, form, numbers, resume_from=None):
    seed(rank + 10 * bool(resume_from))
    net = started(opt.DistOpt(opt.AdamW(opt.CosineDecay(0.1, 9), clip_norm=1, accumulate=2)))
    if resume_from:
        net.load_states(resume_from)
    for number in numbers:
        y = net.forward(noise(8, 1, 4, 4), (number + rank) % 5 == 0)
        UPDATES[form](net.optimizer, autograd.softmax_cross_entropy(y, np.arange(8) % 2))
    return net


def save_and_be_killed(rank, folder):
    for form in UPDATES:
        trained(rank, form, range(5)).save_states(folder / f"{form}.zip")
    net = trained(rank, "plain", range(4))
    net.save_states(folder / "same.zip")
    if rank == 0:
        net.save_states(folder / "first.zip")
    with pytest.raises(InputError, match="exists already"):
        net.save_states(folder / "plain.zip")
    world().mean(0)
    if rank == 1:
        signal.raise_signal(signal.SIGKILL)
    world().mean(0)


def checkpoints_of_a_killed_job_resume_exactly(rank, folder):
    assert not list(folder.glob("same.zip.*"))
    for form, name, done in [
        *((form, form, 5) for form in UPDATES),
        ("plain", "same", 4),
        ("plain", "first", 4),
    ]:
        whole = values_of(trained(rank, form, range(10)))
        assert values_of(trained(rank, form, range(done, 10), folder / f"{name}.zip")) == whole, name


def fail(rank, how):
    net = compiled(opt.DistOpt())
    for step, x in enumerate(X):
        if step == 2 and rank == 1:
            if how == "raise":
                raise RuntimeError("the disk is full")
            sys.exit(int(how))
        net.optimizer(net.loss(x[rank]))


CHECKS = [
    two_ranks_equal_one_process_with_both_halves,
    ranks_may_reach_different_parameters,
    parameters_of_one_name_and_shape_are_told_apart,
    different_models_are_refused,
    layers_may_be_made_lazily_and_on_one_rank_first,
    one_rank_may_load_for_all,
    ranges_and_statistics_are_shared,
    ranks_share_cores_but_not_dropout_masks,
    updates_send_what_singa_s_do,
    tensors_are_summed_by_hand,
    checkpoints_of_a_killed_job_resume_exactly,
]

if __name__ == "__main__":
    gc.freeze()  # or each new DistOpt would collect through all that has been imported
    warnings.simplefilter("error")
    autograd.training, (name, argument) = True, sys.argv[1:]
    if argument == "early" and os.environ["PMI_RANK"] == "1":
        raise RuntimeError("there is no data")
    if name == "fail":
        fail(world().rank, argument)
    else:
        for check in CHECKS if name == "all" else [globals()[name]]:
            check(world().rank, Path(argument))
            os.write(1, f"{check.__name__}\n".encode())
