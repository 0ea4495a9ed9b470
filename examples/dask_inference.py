"""Batch inference on a Dask cluster: a local one here, and any other by its `Client`.

usage: python -m examples.dask_inference MODEL.onnx ROWS.npy RESULTS.npy [--batch 256] [--workers 2]
"""

import argparse
from typing import Any

import numpy as np
from dask.distributed import Client, LocalCluster
from numpy.typing import NDArray
from onnx.backend.base import BackendRep

import sonnx_q


def first_output(batch: NDArray[Any], rep: BackendRep) -> NDArray[Any]:
    return rep.run([batch])[0]


def predict(client: Client, model: str, rows: NDArray[Any], batch: int) -> NDArray[Any]:
    """The rep travels as its path and structure, so every worker must see the model's file at that path."""
    # Scattered once, it is compiled once on each worker, and not again for each task.
    [rep] = client.scatter([sonnx_q.prepare(model, threads=1)], broadcast=True)
    batches = client.scatter([rows[start : start + batch] for start in range(0, len(rows), batch)])
    return np.concatenate(client.gather(client.map(first_output, batches, rep=rep)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "rows", "results"):
        parser.add_argument(name)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    # With no dashboard, the scheduler's own HTTP server would still take the fixed port 8787.
    cluster = LocalCluster(
        n_workers=options.workers,
        threads_per_worker=1,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        np.save(options.results, predict(client, options.model, np.load(options.rows), options.batch))


if __name__ == "__main__":
    main()
