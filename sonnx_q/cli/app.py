"""The commands, their flags and their help. Each imports its work late, so that help comes at once."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from sonnx_q.cli.terminal import reporting_errors, show

_DATA = "Feeds: .npz, .npy, .pb or .json files, or folders of them."
_DATA_OR_TEXT = f"{_DATA} For a language model, also text: .txt, .md or .jsonl."

Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file.")]
OptionalData = Annotated[list[Path] | None, Argument(metavar="DATA", help=_DATA)]
NewModel = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")]
NewModelOrFolder = Annotated[
    Path,
    Option("--output", "-o", metavar="PATH", help="An .onnx file, or a new folder for a language model."),
]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
BatchSize = Annotated[
    int | None, Option(min=1, metavar="N", help="Cut the data along its first axis into feeds of N samples.")
]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="By default, one for each usable CPU.")]
Precision = Annotated[
    Literal["exact", "fast"], Option(help="fast rounds activations against narrow weights, and KV caches.")
]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Leave nodes of this name or operator type as they are. May be repeated."),
]
LanguageModel = Annotated[str, Argument(metavar="MODEL", help="A folder, a hub name or an .onnx file.")]
Variant = Annotated[
    str | None, Option(metavar="NAME", help="One of the folder's files, such as model_q4.onnx.")
]
System = Annotated[str | None, Option(metavar="TEXT", help="The system message.")]
MaxTokens = Annotated[int | None, Option(min=0, metavar="N", help="The most new tokens.")]
Temperature = Annotated[float | None, Option(min=0, metavar="T", help="0 is greedy.")]
TopK = Annotated[int | None, Option(min=0, metavar="K", help="Draw from the K likeliest tokens.")]
TopP = Annotated[
    float | None, Option(min=0, max=1, metavar="P", help="Draw from the likeliest tokens that add up to P.")
]
MinP = Annotated[
    float | None,
    Option(min=0, max=1, metavar="P", help="Draw from tokens at least P times as likely as the best."),
]
Penalty = Annotated[float | None, Option(metavar="X", help="Above 1, tokens seen before become less likely.")]
Seed = Annotated[int | None, Option(min=0, metavar="N", help="For the same text in each run.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End before this. May be repeated.")]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def main() -> None:
    with reporting_errors():
        app(prog_name="sonnx-q")


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  sonnx-q {line}" for line in lines)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import distributions

        versions = (installed.version for installed in distributions(name="sonnx_q"))
        typer.echo(f"sonnx-q {next(versions, '(not installed)')}")
        raise typer.Exit


@app.callback(
    epilog=_examples(
        "inspect model.onnx",
        "quantize model.onnx calibration/ --scheme int8 -o int8.onnx",
        "compare model.onnx int8.onnx test/ --html report.html",
        "bench int8.onnx",
        "chat folder/",
    )
)
def _top(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect, run, quantize, fine-tune, compare and time ONNX models, and generate text with them."""


@app.command(epilog=_examples("inspect model.onnx", "inspect model.onnx --json | jq .unsupported"))
def inspect(model: Model, json: Json = False) -> None:
    """Show what is in a model, and whether it can run."""
    from sonnx_q.cli.inspection import inspect_model

    show(inspect_model(model), json)


@app.command(
    epilog=_examples(
        "run model.onnx feed.npz -o outputs.npz",
        "run model.onnx input_ids.npy attention_mask.npy --json",
        "run model.onnx test_data_set_0/",
    )
)
def run(
    model: Model,
    data: OptionalData = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="An .npz file for the outputs.")
    ] = None,
    batch_size: BatchSize = None,
    threads: Threads = None,
    precision: Precision = "exact",
    json: Json = False,
) -> None:
    """Run a model on each feed."""
    from sonnx_q.cli.running import run_feeds

    show(run_feeds(model, data or [], batch_size, output, threads, precision, with_values=json), json)


@app.command(
    epilog=_examples(
        "quantize model.onnx --scheme int4 -o int4.onnx",
        "quantize model.onnx images.npy --batch-size 8 --scheme int8 -o int8.onnx",
        "quantize model.onnx calibration/ --scheme int4 --exclude '*lm_head*' -o int4.onnx",
        "quantize model.onnx --scheme int8 --dynamic --target onnxruntime -o int8.onnx",
        "quantize folder/ essays.txt --scheme int4 --max-size 92MB -o small/",
    )
)
def quantize(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An ONNX file, or a language model's folder or name.")
    ],
    data: Annotated[list[Path] | None, Argument(metavar="DATA", help=_DATA_OR_TEXT)] = None,
    *,
    scheme: Annotated[Literal["int8", "fp8", "int4", "nvfp4", "mxfp4"], Option(help="The number format.")],
    output: NewModelOrFolder,
    algorithm: Annotated[
        str | None,
        Option(
            metavar="STEPS",
            help="Steps joined by +: awq or smoothquant; rtn or gptq; bias_correction; "
            "minmax, percentile, entropy or mse.",
        ),
    ] = None,
    exclude: Exclude = None,
    activations: Annotated[
        bool | None, Option(help="Quantize activations too. By default, only the 8-bit schemes do.")
    ] = None,
    dynamic: Annotated[
        bool, Option("--dynamic", help="For int8: find the ranges of activations in each run.")
    ] = False,
    block_size: Annotated[int | None, Option(metavar="N", help="For the 4-bit schemes.")] = None,
    embeddings: Annotated[
        bool | None, Option(help="Quantize tables too. By default, only under --max-size.")
    ] = None,
    target: Annotated[
        Literal["onnxruntime", "openvino", "tensorrt"] | None, Option(help="Keep to what this engine runs.")
    ] = None,
    max_error: Annotated[
        float | None,
        Option(metavar="ERROR", help="Keep layers wide until no output's relative error is above this."),
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="The best file within a size such as 92MB.")
    ] = None,
    effort: Annotated[
        Literal["quick", "normal", "thorough"], Option(help="thorough also tunes the result.")
    ] = "normal",
    check: Annotated[bool, Option(help="Run the result in its target, if that is installed.")] = True,
    file: Variant = None,
    batch_size: BatchSize = None,
    json: Json = False,
) -> None:
    """Write a quantized copy of a model, calibrated on the data.

    A language model's folder gives a folder for ONNX Runtime. Without data, the model writes its own text.
    """
    from sonnx_q.cli.quantizing import Data, bytes_in, quantize_any

    if dynamic and activations is False:
        raise typer.BadParameter("--dynamic quantizes activations, which --no-activations forbids")
    result = quantize_any(
        model,
        file,
        Data(data or [], batch_size),
        output,
        check,
        scheme=scheme,
        algorithm=algorithm,
        exclude=exclude or (),
        activations="dynamic" if dynamic else activations,
        block_size=block_size,
        embeddings=embeddings,
        target=target,
        max_error=max_error,
        max_size=bytes_in(max_size),
        effort=effort,
    )
    show(result, json)


@app.command(
    epilog=_examples(
        "autocast model.onnx calibration/ -o fp16.onnx",
        "autocast model.onnx --type bf16 --keep-io-types --exclude Softmax -o bf16.onnx",
    )
)
def autocast(
    model: Model,
    data: OptionalData = None,
    *,
    output: NewModel,
    low_type: Annotated[Literal["fp16", "bf16"], Option("--type", help="The 16-bit type.")] = "fp16",
    keep_io_types: Annotated[
        bool, Option("--keep-io-types", help="Keep inputs and outputs float32.")
    ] = False,
    data_max: Annotated[
        float,
        Option(metavar="LIMIT", help="A node that meets larger values stays float32. inf skips the run."),
    ] = 512,
    exclude: Exclude = None,
    batch_size: BatchSize = None,
    json: Json = False,
) -> None:
    """Write a float16 or bfloat16 copy of a model.

    Nodes that need float32 keep it. Their ranges are measured on the data, or else on random inputs.
    """
    from sonnx_q.cli.converting import autocast_file

    result = autocast_file(
        model, data or [], batch_size, output, low_type, keep_io_types, data_max, exclude or []
    )
    show(result, json)


@app.command(
    epilog=_examples(
        "compare model.onnx int8.onnx test/ --html report.html",
        "compare model.onnx fp16.onnx feed.npz --json | jq .error",
        "compare folder/ small/ essay.txt",
    )
)
def compare(
    original: Annotated[Path, Argument(metavar="ORIGINAL", help="The model as it was.")],
    changed: Annotated[Path, Argument(metavar="CHANGED", help="The model after any tool changed it.")],
    data: Annotated[list[Path], Argument(metavar="DATA", help=_DATA_OR_TEXT)],
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also time both models, and write a report as one page.")
    ] = None,
    batch_size: BatchSize = None,
    json: Json = False,
) -> None:
    """Find where a changed model lost accuracy."""
    from sonnx_q.cli.comparing import compare_files

    show(compare_files(original, changed, data, batch_size, html), json)


@app.command(
    epilog=_examples(
        "bench model.onnx feed.npz --threads 4",
        "bench model.onnx --size batch=8 --size sequence=128",
        "bench model.onnx feed.npz --against onnxruntime,openvino",
        "bench folder/ --context 2048 --precision fast",
    )
)
def bench(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An ONNX file, or a language model's folder or name.")
    ],
    data: OptionalData = None,
    size: Annotated[
        list[str] | None, Option(metavar="AXIS=N", help="Size of a named axis of the random inputs.")
    ] = None,
    context: Annotated[
        int | None, Option(min=1, metavar="N", help="Tokens in a language model's prompt. By default, 128.")
    ] = None,
    file: Variant = None,
    runs: Annotated[
        int | None, Option(min=1, metavar="N", help="By default, as many as fit in a second, and at least 5.")
    ] = None,
    batch_size: BatchSize = None,
    threads: Threads = None,
    precision: Precision = "exact",
    against: Annotated[
        str | None,
        Option(metavar="NAMES", help="Also time it in these, and compare results: onnxruntime,openvino."),
    ] = None,
    json: Json = False,
) -> None:
    """Time a model, and show where the time goes.

    It runs on the first feed of the data, or else on random inputs. Without data or --size, a language model
    is timed on a prompt, and on one token after it.
    """
    from sonnx_q.cli.timing import bench_any

    result = bench_any(
        model, data or [], batch_size, size or [], context, file, runs, threads, precision, against
    )
    show(result, json)


@app.command(
    "exec",
    context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True},
    epilog=_examples(
        "exec script.py --its-flag", "exec -m package.tool page.png", "exec rapidocr -img page.png"
    ),
)
def execute(
    command: Annotated[
        list[str],
        Argument(metavar="SCRIPT ...", help="A Python file, -m MODULE or a command, and its arguments."),
    ],
    precision: Annotated[
        Literal["exact", "fast"] | None, Option(help="Of its sessions. By default, exact.")
    ] = None,
) -> None:
    """Run a Python program that imports onnxruntime, with sonnx_q in its place."""
    from sonnx_q.cli import executing

    executing.execute(command, precision)


@app.command(
    epilog=_examples(
        "generate folder/ 'Once upon a time' --max-tokens 100 --temperature 0.7",
        "generate folder/ --chat --precision fast < question.txt",
        "generate whisper/ --features mel.npy",
    )
)
def generate(
    model: LanguageModel,
    prompt: Annotated[str | None, Argument(metavar="PROMPT", help="By default, the standard input.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    system: System = None,
    features: Annotated[
        Path | None, Option(metavar="FILE", help="An .npy file for an encoder that takes no text.")
    ] = None,
    prefix: Annotated[str | None, Option(metavar="TEXT", help="What the decoder starts with.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    stop: Stop = None,
    file: Variant = None,
    threads: Threads = None,
    precision: Precision = "exact",
    json: Json = False,
) -> None:
    """Continue a text with a language model.

    Settings that are left out have the folder's values.
    """
    from sonnx_q.cli import generating

    asked = generating.prompt_of(prompt, chat, system, features)
    options = generating.options_of(
        max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed, stop
    )
    generating.generate(model, file, threads, precision, asked, options | {"prefix": prefix}, json)


@app.command(epilog=_examples("chat folder/", "chat folder/ --system 'Answer in French.' --precision fast"))
def chat(
    model: LanguageModel,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    stop: Stop = None,
    file: Variant = None,
    threads: Threads = None,
    precision: Precision = "exact",
) -> None:
    """Talk to a language model, a line at a time.

    Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D ends it.
    """
    from sonnx_q.cli import generating

    options = generating.options_of(
        max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed, stop
    )
    generating.chat(model, file, threads, precision, system, options)


@app.command(
    epilog=_examples(
        "finetune folder/ stories.txt chats.jsonl -o tuned/",
        "finetune int4.onnx images.npy --batch-size 8 --teacher model.onnx -o better.onnx",
        "finetune int4/ text/ --teacher float/ --rank 8 -o better/ --resume",
    )
)
def finetune(
    model: LanguageModel,
    data: Annotated[
        list[Path], Argument(metavar="DATA", help="Text (.txt, .md, .jsonl), feeds, or folders.")
    ],
    output: NewModelOrFolder,
    teacher: Annotated[str | None, Option(metavar="MODEL", help="Learn this model's outputs.")] = None,
    rank: Annotated[int | None, Option(min=1, metavar="N", help="Of the adapters. By default, 8.")] = None,
    alpha: Annotated[float | None, Option(metavar="X", help="Adapters count alpha / rank times.")] = None,
    target: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Weights or nodes to adapt. May be repeated.")
    ] = None,
    merge: Annotated[bool, Option("--merge", help="Round the adapters into the weights.")] = False,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="By default, one pass over the data.")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(min=0, metavar="X", help="By default, 1e-3 for adapters and 2e-5 for weights.")
    ] = None,
    tokens: Annotated[int | None, Option(min=1, metavar="N", help="In a sequence. By default, 256.")] = None,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Sequences or samples in a batch.")
    ] = None,
    accumulate: Annotated[int, Option(min=1, metavar="N", help="Batches in a step, on each rank.")] = 1,
    held_back: Annotated[
        float, Option(min=0, max=0.5, metavar="SHARE", help="Of the data, from its end; at least a batch.")
    ] = 0.05,
    save_every: Annotated[int, Option(min=1, metavar="N", help="Steps between checkpoints.")] = 50,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint, if there is one.")] = False,
    seed: Annotated[int, Option(min=0, metavar="N", help="For the adapters and the order of the data.")] = 0,
    file: Variant = None,
    json: Json = False,
) -> None:
    """Train a file, and write one of the same kind.

    On text, a language model gets LoRA adapters. With a teacher, any model learns that one's outputs: in its
    own weights or, given --rank, in adapters. Start it with mpiexec for several ranks.
    """
    from sonnx_q.cli import tuning

    if learning_rate == 0:
        raise typer.BadParameter("it must be above 0", param_hint="--learning-rate")
    result = tuning.finetune(
        model,
        file,
        output,
        tuning.Data(data, teacher, tokens, batch_size),
        tuning.Adapters(rank, alpha, target, merge),
        tuning.Schedule(steps, learning_rate or 0, accumulate, held_back, seed),
        tuning.Saving(Path(f"{output}.checkpoint"), save_every, resume),
    )
    if result is not None:
        show(result, json)
