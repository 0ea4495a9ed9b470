"""sonnx_q beside ONNX Runtime and OpenVINO, on real models that it downloads and builds. Linux only.

python -m benchmarks.inference [WORD ...]     # only the rows whose name has one of the words
"""

import argparse
from typing import NamedTuple

import numpy as np

from benchmarks import limits
from benchmarks.engines import ENGINES, Contender
from benchmarks.kinds import KINDS
from benchmarks.workloads import feeds_of, path_of


class Row(NamedTuple):
    model: str
    feed: str = ""
    exact: bool = True
    """Whether every engine is told to compute what the graph says, or may round activations to int8."""
    within: float = 1e-4
    """How far a peer's answer may be from ours for its time to count."""


ROWS = [
    *(Row(f"smollm2_{bits}", feed) for bits in ("nvfp4", "int4") for feed in ("decode", "prefill128")),
    *(
        Row(f"smollm2_{bits}", feed, False, 0.05)
        for bits in ("nvfp4", "int4")
        for feed in ("decode", "prefill128")
    ),
    *(Row("smollm2_fp32", feed) for feed in ("decode", "prefill128")),
    *(Row("resnet50_fp32", feed) for feed in ("batch1", "batch8")),
    *(Row("resnet50_qdq", feed, within=0.035) for feed in ("batch1", "batch8")),
    Row("resnet50_qlinear", "batch1", within=0.035),
    Row("minilm_fp32", "seq128"),
    *(Row(f"{name}_fp32", within=1e-3) for name in KINDS),
    # One rounding that flips moves the rest of these.
    Row("minilm_int8", "seq128", within=0.2),
    *(Row(name, within=0.2) for name in ("mobilenet_qdq", "deeplab_qdq", "lstm_int8")),
]
HALVES = [("resnet50", "batch1"), ("minilm", "seq128"), ("smollm2", "decode"), ("smollm2", "prefill128")]


def take_turns(contenders: list[Contender], rounds: int) -> None:
    for _ in range(rounds):
        for contender in contenders:
            contender.take_turn()
    for contender in contenders:
        contender.close()


def share_of_limit(row: Row, seconds: float, threads: int) -> str:
    weight_bytes, products = limits.work_of(path_of(row.model), feeds_of(row.model)[row.feed])
    integers = not row.exact or row.model.endswith(("qdq", "qlinear", "int8"))
    bounds = {
        "memory": weight_bytes / limits.bytes_per_second(threads),
        "int8" if integers else "float32": products / limits.products_per_second(threads, integers),
    }
    name = max(bounds, key=bounds.__getitem__)
    return f"{bounds[name] / seconds:.0%} of {name}"


def race(row: Row, threads: int, rounds: int) -> list[str]:
    path, feed = str(path_of(row.model)), feeds_of(row.model)[row.feed]
    ours, *peers = contenders = [Contender(engine, path, threads, row.exact, feed) for engine in ENGINES]
    take_turns(contenders, rounds)
    answer, cells, rivals = ours.rounds[0].first_output, [], []
    for peer in peers:
        if not peer.rounds:
            cells.append("cannot load")
            continue
        error = np.linalg.norm(peer.rounds[0].first_output - answer) / np.linalg.norm(answer)
        rivals += [peer.seconds] if error <= row.within else []
        cells.append(f"{peer.seconds * 1e3:.1f}" + ("" if error <= row.within else f" (off by {error:.0e})"))
    leanest = min(peer.rounds[-1].peak_megabytes for peer in peers if peer.rounds)
    return [
        f"{row.model} {row.feed}".strip() + ("" if row.exact else ", fast"),
        f"{ours.seconds * 1e3:.1f}",
        *cells,
        f"{min(rivals) / ours.seconds:.2f}" if rivals else "none agrees",
        share_of_limit(row, ours.seconds, threads),
        f"{ours.load_seconds:.1f}",
        f"{ours.rounds[-1].peak_megabytes:.0f} ({leanest:.0f})",
    ]


def halves(model: str, feed: str, threads: int, rounds: int) -> list[str]:
    names, inputs = [f"{model}_{kind}" for kind in ("fp32", "fp16", "bf16")], feeds_of(model)[feed]
    wide, *narrow = contenders = [
        Contender("sonnx_q", str(path_of(name)), threads, True, inputs) for name in names
    ]
    take_turns(contenders, rounds)
    return [f"{model} {feed}", *(f"{contender.seconds / wide.seconds:.2f}" for contender in narrow)]


def print_row(cells: list[str], is_header: bool = False) -> None:
    print(
        "| " + " | ".join(cells) + " |" + ("\n" + "|---" * len(cells) + "|" if is_header else ""), flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    times = [f"{engine}, ms" for engine in ENGINES]
    print_row(
        ["Model", *times, "Best peer / ours", "Limit reached", "Load, s", "Peak MB (leanest peer)"], True
    )
    for row in ROWS:
        if any(word in f"{row.model} {row.feed}" for word in args.words):
            print_row(race(row, args.threads, args.rounds))
    print()
    print_row(["Model", "fp16 / fp32", "bf16 / fp32"], True)
    for model, feed in HALVES:
        if any(word in f"{model}_fp16 {feed}" for word in args.words):
            print_row(halves(model, feed, args.threads, args.rounds))
    print(f"\nLimits: memory {limits.bytes_per_second(args.threads) / 1e9:.0f} GB/s", end="")
    for name, integers in (("float32", False), ("int8", True)):
        print(
            f", {name} {limits.products_per_second(args.threads, integers) / 1e9:.0f} G multiply-adds/s",
            end="",
        )
    print()


if __name__ == "__main__":
    main()
