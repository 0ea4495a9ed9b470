"""One LoRA step on a language model's file, beside an exact run of the same tokens.

python -m benchmarks.lora FOLDER [--tokens 128] [--rank 8]
"""

import argparse
import resource
import statistics
import time

import numpy as np

import sonnx_q
from sonnx_q import opt, sonnx
from sonnx_q.generation.whole import WholeSequences
from sonnx_q.tuning.language import next_token_loss

ROUNDS = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rank", type=int, default=8)
    arguments = parser.parse_args()
    decoder = WholeSequences(arguments.folder)
    ids = np.random.default_rng(0).integers(decoder.vocabulary_size or 2, size=(1, arguments.tokens + 1))
    net, optimizer = sonnx.SONNXModel(decoder.path).add_lora(arguments.rank), opt.AdamW(1e-3)
    net.train()

    def step() -> float:
        optimizer(loss := next_token_loss(net, decoder, ids))
        return float(loss)

    losses = [step() for _ in range(3)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    rep, feed, turns = sonnx_q.prepare(decoder.path), decoder.feed(ids[:, :-1]), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        rep.run(feed)
        middle = time.perf_counter()
        losses.append(step())
        turns.append((time.perf_counter() - middle, middle - start))
    training, running = map(statistics.median, zip(*turns, strict=True))
    print(f"step {training:.2f} s, run {running:.2f} s, ratio {training / running:.2f}; peak {peak:.0f} MiB")
    print(f"loss from {losses[0]:.2f} to {losses[-1]:.2f}")


if __name__ == "__main__":
    main()
