"""`sonnx-q generate` and `sonnx-q chat`. The text goes to stdout as it comes, and all else to stderr."""

import signal
import sys
from pathlib import Path

import numpy as np

from sonnx_q.cli.terminal import Result, say, show, write
from sonnx_q.errors import InputError
from sonnx_q.generation import Generation, LanguageModel
from sonnx_q.generation.model import Prompt
from sonnx_q.generation.options import Options
from sonnx_q.report.text import printable
from sonnx_q.runtime.data_formats import read_npy

_INTERRUPTED = 128 + signal.SIGINT


def options_of(
    max_tokens: int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
    penalty: float | None,
    seed: int | None,
    stop: list[str] | None,
) -> Options:
    sampling = Options(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
    return sampling | Options(max_tokens=max_tokens, repetition_penalty=penalty, stop=stop or None)


def prompt_of(text: str | None, as_chat: bool, system: str | None, features: Path | None) -> Prompt:
    if features is None:
        text = sys.stdin.read() if text is None else text
        return [*_opening(system), {"role": "user", "content": text}] if as_chat or system else text
    if text is not None or as_chat or system:
        raise InputError("--features takes the place of a prompt; --prefix gives the decoder its first text")
    return np.asarray(read_npy(features))


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def generate(
    source: str,
    file: str | None,
    threads: int | None,
    precision: str,
    prompt: Prompt,
    options: Options,
    as_json: bool,
) -> None:
    generation = LanguageModel(source, threads, precision, file=file).generate(prompt, **options)
    is_whole = _stream(generation, silently=as_json)
    if as_json:
        names = ("text", "tokens", "prompt_tokens", "finish_reason", "prompt_seconds", "tokens_per_second")
        show(Result({name: getattr(generation, name) for name in names}, ""), as_json)
    if not is_whole:
        sys.exit(_INTERRUPTED)


def chat(
    source: str, file: str | None, threads: int | None, precision: str, system: str | None, options: Options
) -> None:
    """At a terminal, an error or Ctrl-C ends only the answer."""
    lm = LanguageModel(source, threads, precision, file=file)
    lm.encode([*_opening(system), {"role": "user", "content": "Hello"}])  # fail before anything is typed
    context, messages, is_typed = lm.context(), _opening(system), sys.stdin.isatty()
    while True:
        try:
            line = input("> " if is_typed else "")
        except EOFError:
            return write("\n" * is_typed)
        if line.strip() == "/clear":
            messages = _opening(system)
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                generation = lm.generate(asked, context=context, **options)
            except InputError as error:
                if not is_typed:
                    raise
                say("error", f"{error} (/clear starts afresh)")
                continue
            if not _stream(generation, silently=False) and not is_typed:
                sys.exit(_INTERRUPTED)
            messages = [*asked, {"role": "assistant", "content": generation.text}]


def _stream(generation: Generation, silently: bool) -> bool:
    """Whether it came to its end."""
    try:
        for text in generation:
            if not silently:
                write(_harmless(text) if sys.stdout.isatty() else text)
    except KeyboardInterrupt:
        pass
    if not silently:
        write("\n")
        speed = f", {rate:.1f} tokens a second" if (rate := generation.tokens_per_second) else ""
        prompt = f"{len(generation.prompt_tokens)} tokens of prompt in {generation.prompt_seconds:.2f} s"
        print(f"[{prompt}; {len(generation.tokens)} new{speed}]", file=sys.stderr)
    return generation.finish_reason is not None


def _harmless(text: str) -> str:
    """A model may write the escape codes that a terminal obeys."""
    return "".join(
        printable(c) if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f" else c for c in text
    )
