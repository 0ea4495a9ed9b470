"""Language models under precision="fast": their speed beside llama.cpp, and their error. Linux only.

python -m benchmarks.text speed [--contexts 128,2048]    # a decoder of 1.2B parameters, with random weights
python -m benchmarks.text error [MODEL ...]              # SmolLM2 in 4 bits, or files with its tokenizer
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

import sonnx_q
from benchmarks import limits, random_decoder, workloads
from benchmarks.engines import peak_megabytes
from benchmarks.inference import print_row
from benchmarks.inputs import passages
from benchmarks.quality import divergence
from sonnx_q.formats.dtypes import Array

_ENGINES = ("sonnx_q", "llama.cpp")
_TOKENS, _BATCH, _BATCH_PROMPT = 16, 8, 32
_JUDGED_TOKENS, _PIECE = 2048, 256


class Turn(NamedTuple):
    prompt_seconds: float
    token_seconds: float
    peak_megabytes: float
    logits: Array


@cache
def _loaded(engine: str, folder: Path, threads: int) -> Any:
    if engine == "sonnx_q":
        return sonnx_q.LanguageModel(folder, threads, "fast")
    from llama_cpp import Llama

    options = {"n_threads": threads, "n_threads_batch": threads, "n_ctx": random_decoder.CONTEXT}
    return Llama(str(folder / "model.gguf"), flash_attn=True, verbose=False, **options)


def _new_sequence(model: Any) -> Callable[[list[int]], Array]:
    if isinstance(model, sonnx_q.LanguageModel):
        return model.context().feed
    from llama_cpp import llama_get_logits_ith

    def feed(ids: list[int]) -> Array:
        model.eval(ids)
        return np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), [model.n_vocab()]).copy()

    model.reset()
    return feed


def _random_ids(*shape: int) -> Any:
    return np.random.default_rng(0).integers(random_decoder.VOCABULARY, size=shape).tolist()


def _turn(engine: str, folder: Path, threads: int, context: int) -> Turn:
    feed, ids = _new_sequence(_loaded(engine, folder, threads)), _random_ids(context + _TOKENS)
    starts = [time.perf_counter()]
    for piece in [ids[:context], *([token] for token in ids[context:])]:
        logits = feed(piece)
        starts.append(time.perf_counter())
    prompt, *tokens = np.diff(starts).tolist()
    return Turn(prompt, statistics.median(tokens), peak_megabytes(), logits)


def _tokens_a_second(folder: Path, threads: int, sequences: int) -> float:
    """After the prompts, each of which gives a first token."""
    model, prompts = _loaded("sonnx_q", folder, threads), _random_ids(sequences, _BATCH_PROMPT)
    # Greedy, but without prompt lookup: random weights repeat themselves, and one sequence would skip steps.
    results = model.generate_batch(prompts, max_tokens=1 + _TOKENS, temperature=1, top_k=1)
    return float(sum(result.tokens_per_second for result in results))


def speed(contexts: list[int], threads: int, rounds: int) -> None:
    folder = random_decoder.folder_of_both()
    print_row(["Context", "Engine", "Prompt, s", "Token, ms", "Of the bandwidth", "Peak MB"], True)
    notes = []
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in _ENGINES
        }
        for context in contexts:
            turns, rates = {name: list[Turn]() for name in _ENGINES}, []
            for _ in range(rounds):
                for name, process in processes.items():
                    time.sleep(0.1)  # until the last engine's threads have stopped spinning
                    turns[name].append(process.submit(_turn, name, folder, threads, context).result())
                    rates.append(limits.bytes_per_second(threads))
            rate = statistics.median(rates)
            for name, taken in turns.items():
                prompt = statistics.median(turn.prompt_seconds for turn in taken)
                token = statistics.median(turn.token_seconds for turn in taken)
                share = random_decoder.bytes_of_a_token(context) / token / rate
                cells = (
                    f"{prompt:.2f}",
                    f"{token * 1e3:.1f}",
                    f"{share:.0%}",
                    f"{taken[-1].peak_megabytes:.0f}",
                )
                print_row([str(context), name, *cells])
            ours, theirs = (taken[0].logits for taken in turns.values())
            apart = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            notes.append(
                f"At {context}: memory gives {rate / 1e9:.1f} GB/s; the logits are {apart:.3f} apart."
            )
        rates_of = [
            [processes["sonnx_q"].submit(_tokens_a_second, folder, threads, n).result() for n in (1, _BATCH)]
            for _ in range(rounds)
        ]
    one, many = np.median(rates_of, 0)
    notes.append(
        f"Tokens a second: {one:.1f} for one sequence, {many:.1f} for {_BATCH} ({many / one:.2f} times)."
    )
    print("", *notes, sep="\n")


def error(models: list[str], threads: int) -> None:
    [[ids]] = passages(workloads.SMOLLM2, topics["compound"], 1, _JUDGED_TOKENS).tolist()
    print_row(["Model", f"KL, all {len(ids)} positions", f"KL, last {_PIECE}", "Same first choice"], True)
    for name in models or ["smollm2_int4", "smollm2_nvfp4"]:
        path = name if Path(name).exists() else workloads.path_of(name)
        contexts = [
            sonnx_q.LanguageModel(path, threads, precision).context() for precision in ("exact", "fast")
        ]
        divergences, agreements = [], []
        for first in range(0, len(ids), _PIECE):
            exact, fast = (context.feed_all(ids[first : first + _PIECE]) for context in contexts)
            divergences.append(divergence(exact, fast))
            agreements.append(np.mean(exact.argmax(-1) == fast.argmax(-1)))
        cells = f"{np.mean(divergences):.4f}", f"{divergences[-1]:.4f}", f"{np.mean(agreements):.1%}"
        print_row([Path(name).stem, *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "error"])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--contexts", default="128,2048")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_intermixed_args()
    if args.what == "speed":
        speed([int(context) for context in args.contexts.split(",")], args.threads, args.rounds)
    else:
        error(args.models, args.threads)


if __name__ == "__main__":
    main()
