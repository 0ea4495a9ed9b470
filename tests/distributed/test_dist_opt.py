import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from sonnx_q import InputError, UnsupportedError, opt
from tests.distributed.ranks import CHECKS, X, compiled
from tests.test_resuming import ROOT, values_of
from tests.training import fresh_mode as fresh_mode

ON_THIS_MACHINE = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def two_ranks(*arguments):
    launcher = [
        Path(sysconfig.get_path("scripts"), "mpiexec"),
        "-hosts",
        "127.0.0.1",
        "-localhost",
        "127.0.0.1",
    ]
    command = [*launcher, "-n", "2", sys.executable, "-m", "tests.distributed.ranks", *arguments]
    environment = os.environ | ON_THIS_MACHINE | {"MPIEXEC_TIMEOUT": "300"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_two_ranks_train_are_killed_and_resume(tmp_path):
    """All checks share one job, since starting it takes longer than they do."""
    killed = two_ranks("save_and_be_killed", tmp_path)
    assert killed.returncode
    assert "signal 9" in killed.stdout + killed.stderr, killed.stderr
    done = two_ranks("all", tmp_path)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == sorted(2 * [check.__name__ for check in CHECKS])


@pytest.mark.parametrize(
    ("how", "status", "message"),
    [
        ("raise", 1, "RuntimeError: the disk is full"),
        ("early", 9, "RuntimeError: there is no data"),
        ("3", 3, "rank 1 is ending, while rank 0 is updating"),
        ("0", 1, "rank 1 is ending"),
    ],
)
def test_the_job_ends_with_a_rank_that_fails(how, status, message):
    done = two_ranks("fail", how)
    assert message in done.stderr
    assert done.returncode == status, done.stdout


def test_without_mpiexec_it_is_one_rank():
    alone, net = compiled(opt.Adam()), compiled(optimizer := opt.DistOpt(opt.Adam()))
    assert (optimizer.world_size, optimizer.global_rank, optimizer.local_rank) == (1, 0, 0)
    for x in X:
        alone.optimizer(alone.loss(x[0]))
        optimizer(net.loss(x[0]))
    assert values_of(net) == values_of(alone)
    assert "mpi4py" not in sys.modules


def test_bad_arguments():
    with pytest.raises(UnsupportedError, match="no NCCL"):
        opt.DistOpt(opt.SGD(), nccl_id=object())
    with pytest.raises(InputError, match="not 0 of 4; start the ranks with mpiexec"):
        opt.DistOpt(opt.SGD(), local_rank=0, world_size=4)
    with pytest.raises(InputError, match="wraps an Optimizer"):
        opt.DistOpt(0.1)
    with pytest.raises(InputError, match="spars is 2"):
        opt.DistOpt().sparsification(np.ones(2), None, 2, True)
