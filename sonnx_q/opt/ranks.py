"""The processes of one job. mpi4py is imported only in those that `mpiexec` started."""

import atexit
import os
import secrets
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from sonnx_q.eager.device import CPU
from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.cores import share_cores, usable_cores

T = TypeVar("T")

_LAUNCHED = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)
"""How many ranks MPICH, a relative of it, or Open MPI has started."""


class Task(IntEnum):
    """What a rank has come to do with the others."""

    ENDING = 0
    UPDATING_ITS_WEIGHTS = 1
    SHARING_A_MODEL = 2
    REDUCING_A_TENSOR = 3
    AVERAGING_A_NUMBER = 4

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class World:
    """That of a process on its own. Every rank has to make the same calls, in the same order."""

    rank = local_rank = 0
    size = 1
    job = ""
    """Tells the checkpoints of this run from those of another."""
    bytes_given = 0
    """The size of all the arrays that this rank has handed to the others."""
    random_states: Sequence[Any] = ()
    """Each rank's, as of the last update."""

    @contextmanager
    def meeting(self, task: Task) -> Iterator[None]:
        """Wait for all ranks, and raise an error if one has come for something else, as it would hang.

        The calls below belong in such a block. An InputError in it has to be raised on every rank.
        """
        yield

    def gather(self, item: T) -> list[T]:
        return [item]

    def broadcast(self, item: T, source: int) -> T:
        return item

    def reduce(self, values: Array, operation: str = "SUM") -> None:
        """In place, on a contiguous array."""

    def exchange(self, rows: Array) -> Array:
        """Send row r to rank r, and get one from each."""
        return rows

    def concatenate(self, values: Array) -> list[Array]:
        """Each rank's vector, of whatever length."""
        return [values]

    def mean(self, number: float, weight: float = 1.0) -> float:
        """Over the ranks, each with its own weight."""
        totals = np.array([float(number) * weight if weight else 0, weight], np.float64)
        with self.meeting(Task.AVERAGING_A_NUMBER):
            self.reduce(totals)
        return float(totals[0] / totals[1])


def _pass_output_on() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.1)  # or the launcher may end before it has read the message


class _MpiWorld(World):
    def __init__(self, launched: int) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(
                f"several ranks need mpi4py and an MPI library: pip install 'sonnx_q[mpi]' ({error})"
            ) from error
        if MPI.COMM_WORLD.size != launched:
            raise UnsupportedError(
                f"mpiexec started {launched} ranks, but mpi4py sees {MPI.COMM_WORLD.size}; "
                "use the mpiexec of the MPI library that mpi4py loads"
            )
        self._mpi, self._comm, self._process = MPI, MPI.COMM_WORLD.Dup(), os.getpid()
        self._mismatch: str | None = None
        self._show_exception, sys.excepthook = sys.excepthook, self._fail
        atexit.register(self._leave)
        self.rank, self.size = self._comm.rank, self._comm.size
        local: Any = self._comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank, own = local.rank, usable_cores()
        share_cores(sum(bool(own & cores) for cores in local.allgather(own)), local.size)
        local.Free()
        self.job = self.broadcast(secrets.token_hex(8), 0)
        self.random_states = self.gather(CPU.random.bit_generator.state)
        CPU._rank = self.rank

    @property
    def _is_running(self) -> bool:
        return os.getpid() == self._process and not self._mpi.Is_finalized()

    def _fail(self, *exception: Any) -> None:
        sys.stderr.write(f"Rank {self.rank} of {self.size} failed:\n")
        self._show_exception(*exception)
        if self._is_running and not self._mismatch:  # or all ranks know, and end with their own status
            _pass_output_on()
            self._mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        """Python does not say with which status it exits. If it is too early, the other ranks notice."""
        if self._is_running and not self._mismatch:
            self._tasks(Task.ENDING)

    def _tasks(self, own: Task) -> list[Task]:
        """MPI's own waiting would spin, on a core that the rank which is awaited may need."""
        sent, tasks, start = np.array([own], np.int8), np.empty(self.size, np.int8), time.perf_counter()
        request = self._comm.Iallgather(sent, tasks)
        while not request.Test():
            if (waited := time.perf_counter() - start) > 0.002:
                time.sleep(min(waited / 50, 0.01))
        return [Task(task) for task in tasks.tolist()]

    @contextmanager
    def meeting(self, task: Task) -> Iterator[None]:
        for rank, other in enumerate(() if self._mismatch else self._tasks(task)):
            if other != task:
                self._mismatch = f"rank {rank} is {other}, while rank {self.rank} is {task}"
        if self._mismatch:
            raise InputError(f"{self._mismatch}; every rank has to take the same steps")
        try:
            yield
        except InputError:
            raise
        except BaseException as error:  # the others wait for a message, whether or not the program catches it
            self._fail(type(error), error, error.__traceback__)
            raise

    def gather(self, item: T) -> list[T]:
        return self._comm.allgather(item)

    def broadcast(self, item: T, source: int) -> T:
        return self._comm.bcast(item, source)

    def reduce(self, values: Array, operation: str = "SUM") -> None:
        self.bytes_given += values.nbytes
        self._comm.Allreduce(self._mpi.IN_PLACE, values, getattr(self._mpi, operation))

    def exchange(self, rows: Array) -> Array:
        self.bytes_given += rows.nbytes
        received = np.empty_like(rows)
        self._comm.Alltoall(rows.view(np.uint8), received.view(np.uint8))
        return received

    def concatenate(self, values: Array) -> list[Array]:
        self.bytes_given += values.nbytes
        sizes = self.gather(values.nbytes)
        received = np.empty(sum(sizes), np.uint8)
        self._comm.Allgatherv(values.view(np.uint8), (received, sizes))
        return [part.view(values.dtype) for part in np.split(received, np.cumsum(sizes)[:-1])]


@cache
def world() -> World:
    """Under `mpiexec` the first call starts MPI, and waits for that of every other rank."""
    return _MpiWorld(_LAUNCHED) if _LAUNCHED > 1 else World()


def _fail_early(show: Callable[..., Any], *exception: Any) -> None:
    """MPICH's launcher overlooks the exit of a rank that has not started MPI, though not its death."""
    show(*exception)
    if not world.cache_info().currsize:
        _pass_output_on()
        signal.raise_signal(signal.SIGKILL)


if _LAUNCHED > 1:
    sys.excepthook = partial(_fail_early, sys.excepthook)
