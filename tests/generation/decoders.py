"""One tiny decoder, in NumPy and in the layouts of several exporters."""

import json

import numpy as np
import onnx
from onnx import numpy_helper

from tests.texts import parsed

VOCABULARY, POSITIONS, WIDTH, HEADS, SIZE, LAYERS, WINDOW = 300, 700, 16, 2, 8, 2, 5
SWITCH = 300
_random = np.random.default_rng(0)
_shapes = {"words": (VOCABULARY, WIDTH), "places": (POSITIONS, WIDTH), "head": (WIDTH, VOCABULARY)}
_shapes |= {f"w{name}{i}": (WIDTH, WIDTH) for name in "qkv" for i in range(LAYERS)}
_shapes |= {"far_places": (POSITIONS, WIDTH)}
W = {
    n: _random.normal(0, 0.3 if n[0] == "w" and n != "words" else 1, s).astype("f")
    for n, s in _shapes.items()
}


def truth(ids, *, window=None, conv=False, source=None, switch=np.inf):
    """Logits for every position. `conv` adds half the token before, and a source its mean embedding."""
    w = {name: x.astype(float) for name, x in W.items()}
    x, back = w["words"][ids] + w["places"][: len(ids)], np.subtract.outer(*[range(len(ids))] * 2)
    if len(ids) > switch:
        x = w["words"][ids] + w["far_places"][: len(ids)]
    if conv:
        x = x + 0.5 * np.pad(x, [(1, 0), (0, 0)])[:-1]
    if source is not None:
        x = x + (w["words"][source] if np.ndim(source) == 1 else source).mean(0)
    for i in range(LAYERS):
        q, k, v = ((x @ w[f"w{name}{i}"]).reshape(-1, HEADS, SIZE).swapaxes(0, 1) for name in "qkv")
        scores = np.where((back >= 0) & (back < (window or np.inf)), q @ k.mT / SIZE**0.5, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        x = np.tanh(x + (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, WIDTH))
    return x @ w["head"]


def greedy(ids, count, **options):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(truth(ids, **options)[-1].argmax()))
    return ids[-count:]


CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "ax1": np.int64([1]),
    "ax2": np.int64([2]),
    "ax12": np.int64([1, 2]),
    "start": np.int64([0]),
    "last": np.int64([-1]),
    "far": np.int64([2**40]),
    "split": np.int64([0, 0, HEADS, SIZE]),
    "join": np.int64([0, 0, WIDTH]),
    "half": np.float32(0.5),
    "nought": np.float32(0),
    "never": np.float32(-1e30),
    "root": np.float32(SIZE**-0.5),
}
STATES = [(i, kind) for i in range(LAYERS) for kind in ("key", "value")]


def caches(pattern, batch="batch", length="seen", size=SIZE):
    return [f'float[{batch}, {HEADS}, {length}, {size}] "{pattern.format(*state)}"' for state in STATES]


def embedded(ids="input_ids", positions="position_ids"):
    return f"e = Gather(words, {ids})  p = Gather(places, {positions})  x0 = Add(e, p)\n"


def counted(ids="input_ids", past="past_key_values.0.key"):
    """`rows`, the positions of the new tokens, and `causal`, a mask over all of them."""
    seen = f'cs = Shape("{past}")  seen = Gather(cs, ax2)' if past else "seen = Identity(start)"
    return f"""{seen}  ns = Shape({ids})  new = Gather(ns, ax1)  total = Add(seen, new)
        a = Squeeze(seen)  b = Squeeze(total)  rows = Range(a, b, one)  columns = Range(zero, b, one)
        column = Unsqueeze(rows, ax1)  causal = LessOrEqual(columns, column)\n"""


MASKED = "m = Cast<to = 9>(attention_mask)  m4 = Unsqueeze(m, ax12)  allowed = And(causal, m4)\n"


def spelled(
    past="past_key_values.{}.{}", present="present.{}.{}", allowed="allowed", x="x0", logits="logits"
):
    text = f"bias = Where({allowed}, nought, never)\n" if allowed else "bias = Identity(nought)\n"
    for i in range(LAYERS):
        for n in "qkv":
            text += f"""{n}m{i} = MatMul({x}, w{n}{i})  {n}r{i} = Reshape({n}m{i}, split)
                {n}{i} = Transpose<perm = [0, 2, 1, 3]>({n}r{i})\n"""
        key, value = (f'"{present.format(i, kind)}"' for kind in ("key", "value"))
        for kind, name in (("key", key), ("value", value)):
            joined = f'Concat<axis = 2>("{past.format(i, kind)}", ' if past else "Identity("
            text += f"{name} = {joined}{kind[0]}{i})\n"
        text += f"""t{i} = Transpose<perm = [0, 1, 3, 2]>({key})  s{i} = MatMul(q{i}, t{i})
            u{i} = Mul(s{i}, root)  l{i} = Add(u{i}, bias)  p{i} = Softmax(l{i})  o{i} = MatMul(p{i}, {value})
            h{i} = Transpose<perm = [0, 2, 1, 3]>(o{i})  j{i} = Reshape(h{i}, join)
            r{i} = Add({x}, j{i})  y{i} = Tanh(r{i})\n"""
        x = f"y{i}"
    return f"{text} {logits} = MatMul({x}, head)"


def grouped(x="x0", attributes=""):
    text = """sums = ReduceSum<keepdims = 0>(attention_mask, ax1)
        ends = Sub(sums, one)  lasts = Cast<to = 6>(ends)
        ms = Shape(attention_mask)  width = Gather(ms, one)  total = Cast<to = 6>(width)\n"""
    for i in range(LAYERS):
        text += "".join(f"{n}{i} = MatMul({x}, w{n}{i})\n" for n in "qkv")
        text += f"""j{i}, "present.{i}.key", "present.{i}.value" = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {HEADS} {attributes}>
            (q{i}, k{i}, v{i}, "past_key_values.{i}.key", "past_key_values.{i}.value", lasts, total)
            r{i} = Add({x}, j{i})  y{i} = Tanh(r{i})\n"""
        x = f"y{i}"
    return f"{text} logits = MatMul({x}, head)"


IDS, MASK, PLACES = (
    "int64[batch, new] input_ids",
    "int64[batch, total] attention_mask",
    "int64[batch, new] position_ids",
)
PAST, PRESENT = caches("past_key_values.{}.{}"), caches("present.{}.{}", length="total")
LOGITS = f"float[batch, new, {VOCABULARY}] logits"


def save(path, inputs, outputs, body):
    model = parsed(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}", com_microsoft=1)
    used = {name: x for name, x in (W | CONSTANTS).items() if name in body}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in used.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def write_json(path, **settings):
    path.write_text(json.dumps(settings))


def genai(folder):
    past = caches("past_key_values.{}.{}", size="kv_cache_dim")
    save(folder / "file.onnx", [IDS, MASK, PLACES, *past], [LOGITS, *PRESENT], embedded() + grouped())
    write_json(folder / "genai_config.json", model={"decoder": {"filename": "file.onnx"}})


def sliding(folder):
    body = embedded() + grouped(attributes=f", local_window_size = {WINDOW}, sliding_window_cache = 1")
    past = caches("past_key_values.{}.{}", length=WINDOW)
    save(folder / "model.onnx", [IDS, MASK, PLACES, *past], [LOGITS, *PRESENT], body)
    return {"window": WINDOW}


def hybrid(folder):
    body = """both = Concat<axis = 1>("past.0.conv", x0)  "present.0.conv" = Slice(both, last, far, ax1)
        before = Slice(both, start, last, ax1)  part = Mul(before, half)  mixed = Add(x0, part)\n"""
    past, present = (f'float[batch, 1, {WIDTH}] "{side}.0.conv"' for side in ("past", "present"))
    inputs, outputs = [IDS, MASK, PLACES, *PAST, past], [LOGITS, *PRESENT, present]
    save(folder / "model.onnx", inputs, outputs, embedded() + body + grouped("mixed"))
    return {"conv": True}


def longrope(folder):
    """Past a length, all positions take another table."""
    long, short = (f"() => (float[n, w] t) {{ t = Identity({name}) }}" for name in ("far_places", "places"))
    body = f"""shape = Shape(attention_mask)  length = Gather(shape, one)
        limit = Constant<value_int = {SWITCH}>()  is_long = Greater(length, limit)
        table = If(is_long) <then_branch = a {long}, else_branch = b {short}>
        e = Gather(words, input_ids)  p = Gather(table, position_ids)  x0 = Add(e, p)\n"""
    save(folder / "model.onnx", [IDS, MASK, PLACES, *PAST], [LOGITS, *PRESENT], body + grouped())


def optimum(folder):
    body = embedded() + counted() + MASKED + spelled()
    save(folder / "model.onnx", [IDS, MASK, PLACES, *PAST], [LOGITS, *PRESENT], body)


def unnamed(folder):
    """One sequence, int32 tokens, no mask, and names that tell nothing."""
    body = (
        counted("a0", "a0key") + embedded("a0", "rows") + spelled("a{}{}", "b{1}{0}", "causal", logits="b0")
    )
    inputs, outputs = caches("a{}{}", batch=1), caches("b{1}{0}", batch=1, length="total")
    save(
        folder / "x.onnx",
        ["int32[1, n] a0", *inputs],
        [f"float[1, n, {VOCABULARY}] b0", *outputs[::-1]],
        body,
    )


def stateless(folder):
    body = counted(past=None) + embedded(positions="rows") + spelled(None, allowed="causal")
    save(folder / "decoder_model.onnx", [IDS], [LOGITS], body)


def one_token(folder):
    inputs = ["int64[batch, 1] input_ids", "int64[batch, 1] position_ids", *PAST]
    save(folder / "model.onnx", inputs, [LOGITS, *PRESENT], embedded() + spelled(allowed=None))


def last_only(folder):
    body = embedded() + counted() + MASKED + spelled(logits="every")
    body += " final = Slice(every, last, far, ax1)  logits = Squeeze(final, ax1)"
    outputs = [f"float[batch, {VOCABULARY}] logits", *PRESENT]
    save(folder / "model.onnx", [IDS, MASK, PLACES, *PAST], outputs, body)


def transformers_js(folder):
    """Embeddings in a file of their own, and a count of the logits to keep."""
    embeds = f"float[batch, new, {WIDTH}] inputs_embeds"
    save(folder / "onnx/embed_tokens.onnx", [IDS], [embeds], "inputs_embeds = Gather(words, input_ids)")
    body = "p = Gather(places, position_ids)  x0 = Add(inputs_embeds, p)\n" + counted("inputs_embeds")
    body += MASKED + spelled(logits="every")
    body += " first = Mul(num_logits_to_keep, last)  logits = Slice(every, first, far, ax1)"
    inputs = [embeds, MASK, PLACES, "int64 num_logits_to_keep", *PAST]
    save(folder / "onnx/decoder_model_merged.onnx", inputs, [LOGITS, *PRESENT], body)


def _branch(name, body, outputs):
    return f"{name} () => ({', '.join(outputs)}) {{ {body} }}"


def _if(first, later, outputs):
    """Inside, the outputs have other names."""
    inner = [name.replace("logits", "inner").replace("present", "made") for name in outputs]
    names = ", ".join(output.rpartition(" ")[2] for output in outputs)
    branches = f"then_branch = {_branch('t', later, inner)}, else_branch = {_branch('e', first, inner)}"
    return f"{names} = If(use_cache_branch) <{branches}>"


def merged(folder, later_mask="allowed"):
    inside = {"present": "made.{}.{}", "logits": "inner"}
    first = embedded() + counted(past=None) + MASKED + spelled(None, **inside)
    later = embedded() + counted() + MASKED + spelled(allowed=later_mask, **inside)
    inputs, outputs = [IDS, MASK, PLACES, *PAST, "bool[1] use_cache_branch"], [LOGITS, *PRESENT]
    save(folder / "decoder_model_merged.onnx", inputs, outputs, _if(first, later, outputs))


def traced_with_one_token(folder):
    """Its branch with a past has lost the causal mask."""
    merged(folder, later_mask="m4")


def pair(folder):
    first = embedded() + counted(past=None) + MASKED + spelled(None)
    save(folder / "decoder_model.onnx", [IDS, MASK, PLACES], [LOGITS, *PRESENT], first)
    optimum(folder)
    (folder / "model.onnx").rename(folder / "decoder_with_past_model.onnx")


LAYOUTS = [genai, sliding, hybrid, optimum, unnamed, stateless, one_token, last_only, transformers_js]
LAYOUTS += [merged, traced_with_one_token, pair]


def encoder_decoder(folder, features=False):
    """As optimum merges them: after the first run, the output for the encoder's cache is a placeholder."""
    hidden = f"float[batch, frames, {WIDTH}]"
    if features:
        inputs, body = [f"{hidden} input_features"], "last_hidden_state = Identity(input_features)"
    else:
        inputs, body = [IDS, MASK], "last_hidden_state = Gather(words, input_ids)"
    save(folder / "encoder_model.onnx", inputs, [f"{hidden} last_hidden_state"], body)

    def branch(cache, past):
        return f"""{counted(past=past and past.format(0, "key"))} {embedded(positions="rows")}
            mf = Cast<to = 1>(encoder_attention_mask)  mr = Unsqueeze(mf, ax1)  count = ReduceSum(mr, ax2)
            sum = MatMul(mr, {cache})  mean = Div(sum, count)  mixed = Add(x0, mean)
            {spelled(past, "made.{}.{}", "causal", "mixed", "inner")}\n"""

    first = branch("encoder_hidden_states", None) + '"made.0.encoder.key" = Identity(encoder_hidden_states)'
    later = branch('"past_key_values.0.encoder.key"', "past_key_values.{}.{}")
    later += '"made.0.encoder.key" = Constant<value = float[1, 1, 1] {0}>()'
    inputs = [IDS, f"{hidden} encoder_hidden_states", "int64[batch, frames] encoder_attention_mask", *PAST]
    inputs += [f'{hidden} "past_key_values.0.encoder.key"', "bool[1] use_cache_branch"]
    outputs = [LOGITS, *PRESENT, f'{hidden} "present.0.encoder.key"']
    save(folder / "decoder_model_merged.onnx", inputs, outputs, _if(first, later, outputs))
    write_json(folder / "config.json", decoder_start_token_id=7)


TEMPLATE = """{% for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("no tools") }}{% endif %}
{{ bos_token }}{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}{{ speaker or "assistant" }}:{% endif %}"""
BEGIN, END = 256, 257


def add_tokenizer(folder, special=()):
    """A token for each byte, as SentencePiece falls back to, two special ones, and some words."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + ["<s>", "</s>", *special]
    names += [f"▁w{i}" for i in range(len(names), VOCABULARY)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    write_json(
        folder / "tokenizer.json",
        version="1.0",
        truncation={"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        added_tokens=[{"id": i, "content": names[i], **flags} for i in range(BEGIN, END + 1 + len(special))],
        decoder={"type": "Sequence", "decoders": steps},
        model={
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {n: i for i, n in enumerate(names)},
            "merges": [],
        },
    )
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", **settings)
    return folder


def scripted(folder, tokens):
    """A model that writes `tokens` at these positions, whatever it reads, and then ends."""
    script = np.full(POSITIONS, END)
    script[: len(tokens) - 1] = list(tokens[1:])
    model = parsed(f"g ({IDS}, {PLACES}) => ({LOGITS}) {{ logits = Gather(script, position_ids) }}")
    model.graph.initializer.append(numpy_helper.from_array(np.eye(VOCABULARY, dtype="f")[script], "script"))
    onnx.save(model, folder / "model.onnx")
    return add_tokenizer(folder)
