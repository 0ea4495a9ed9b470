import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnxruntime.transformers import float16

from sonnx_q import InputError, LanguageModel, UnsupportedError
from sonnx_q.generation.decoder import Decoder
from tests.generation import decoders
from tests.generation.decoders import IDS, LAYOUTS, LOGITS, MASK, PAST, PLACES, POSITIONS, PRESENT, truth

TOKENS = np.random.default_rng(1).integers(decoders.VOCABULARY, size=(4, POSITIONS)).tolist()


def assert_close(found, wanted):
    assert (found.dtype, found.shape) == (np.float32, wanted.shape)
    np.testing.assert_allclose(found, wanted, atol=2e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_sequences_in_pieces_of_any_size(tmp_path, layout):
    options, lm = layout(tmp_path) or {}, LanguageModel(tmp_path)
    contexts, wanted = [lm.context(), lm.context()], [truth(ids, **options) for ids in TOKENS[:2]]
    for size in (3, 1, 1, 12, 1, 300, 1):
        for context, ids, logits in zip(contexts, TOKENS, wanted, strict=False):
            assert_close(context.feed(ids[len(context) :][:size]), logits[len(context) - 1])
    assert contexts[1].tokens == TOKENS[1][:319]
    assert_close(lm.context().feed(TOKENS[0][:600]), wanted[0][599])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rewinding_and_all_logits(tmp_path, layout):
    options, context = layout(tmp_path) or {}, LanguageModel(tmp_path).context()
    random, ids = np.random.default_rng(0), []
    for _ in range(25):
        for _ in range(random.integers(3)):
            ids = ids[: max(0, len(ids) - random.integers(7))]
            context.rewind(len(ids))
        new = random.integers(decoders.VOCABULARY, size=random.choice([1, 1, 4, 9])).tolist()
        ids += new
        assert_close(context.feed_all(new), truth(ids, **options)[-len(new) :])
    context.rewind(0)
    assert_close(context.feed([5]), truth([5], **options)[0])


@pytest.mark.parametrize("layout", [decoders.genai, decoders.optimum, decoders.merged, decoders.unnamed])
def test_fast_stays_close_and_no_step_is_python(tmp_path, layout):
    layout(tmp_path)
    context, wanted = LanguageModel(tmp_path, precision="fast").context(), truth(TOKENS[0][:41])[-1]
    context.feed(TOKENS[0][:40])
    assert "python" not in {step.kernel for step in context.profile([1])}
    assert np.linalg.norm(context.feed(TOKENS[0][40:41]) - wanted) < 0.02 * np.linalg.norm(wanted)


@pytest.mark.parametrize("layout", [decoders.genai, decoders.optimum, decoders.merged])
def test_a_token_makes_no_copy_of_the_cache(tmp_path, layout):
    layout(tmp_path)
    context = LanguageModel(tmp_path).context()
    context.feed(TOKENS[0][:100])
    before = [cache.view() for cache in context._state.values.values()]
    context.feed([1])
    assert len(before) == 4
    assert all(map(np.shares_memory, before, [cache.view() for cache in context._state.values.values()]))


def test_tables_that_switch_by_length(tmp_path):
    decoders.longrope(tmp_path)
    lm, ids, switch = LanguageModel(tmp_path), TOKENS[0], decoders.SWITCH
    context = lm.context()
    for kept, length in [(0, 310), (310, 311), (290, 299), (299, 300), (300, 301), (280, 305), (302, 303)]:
        context.rewind(kept)
        assert_close(context.feed(ids[kept:length]), truth(ids[:length], switch=switch)[-1])
    prompts = [ids[:n] for n in (290, 298, 300, 301, 305)]
    for prompt, generation in zip(prompts, lm.generate_batch(prompts, max_tokens=5), strict=True):
        assert generation.tokens == decoders.greedy(prompt, 5, switch=switch)


def test_a_half_precision_cache_is_not_converted_in_each_run(tmp_path):
    decoders.optimum(tmp_path)
    model = onnx.load(tmp_path / "model.onnx")
    onnx.save(float16.convert_float_to_float16(model, keep_io_types=True), tmp_path / "model.onnx")
    context, wanted = LanguageModel(tmp_path).context(), truth(TOKENS[0][:21])[-1]
    context.feed(TOKENS[0][:20])
    assert np.linalg.norm(context.feed(TOKENS[0][20:21]) - wanted) < 0.02 * np.linalg.norm(wanted)
    assert [cache.view().dtype for cache in context._state.values.values()] == [np.float16] * 4


def test_an_output_keeps_its_name_through_fusion(tmp_path):
    body = """z = MatMul(x0, head)  squares = Mul(z, z)  mean = ReduceMean(squares, last)
        more = Add(mean, half)  size = Sqrt(more)  logits = Div(z, size)"""
    decoders.save(tmp_path / "model.onnx", [IDS, PLACES], [LOGITS], decoders.embedded() + body)
    z = (decoders.W["words"][9] + decoders.W["places"][1]) @ decoders.W["head"]
    assert_close(LanguageModel(tmp_path).context().feed([1, 9]), z / np.sqrt(np.mean(z**2) + 0.5))


def test_contexts_in_threads(tmp_path):
    decoders.genai(tmp_path)
    lm = LanguageModel(tmp_path, threads=2)

    def read(ids):
        context = lm.context()
        return np.array([context.feed([token]) for token in ids[:280]])

    with ThreadPoolExecutor(4) as pool:
        for ids, logits in zip(TOKENS, pool.map(read, TOKENS), strict=True):
            assert_close(logits, truth(ids[:280]))


@pytest.mark.parametrize("layout", [decoders.genai, decoders.hybrid, decoders.unnamed, decoders.merged])
@pytest.mark.parametrize("configured", [None, 20])
def test_past_the_context_length(tmp_path, layout, configured):
    options = layout(tmp_path) or {}
    decoders.write_json(tmp_path / "config.json", max_position_embeddings=configured)
    lm, most, ids = LanguageModel(tmp_path), configured or POSITIONS, TOKENS[0]
    assert (lm.context_length, lm.vocabulary_size) == (most, decoders.VOCABULARY)
    context = lm.context()
    context.feed(ids[: most - 2])
    with pytest.raises(InputError, match=f"context length of {most}"):
        context.feed([1, 2, 3])
    assert_close(context.feed(ids[most - 2 : most]), truth(ids[:most], **options)[-1])


@pytest.mark.parametrize("layout", [decoders.genai, decoders.hybrid])
def test_an_interrupted_feed_adds_nothing(tmp_path, layout, monkeypatch):
    options, context, step = layout(tmp_path) or {}, LanguageModel(tmp_path).context(), Decoder.step
    context.feed(TOKENS[0][:9])

    def interrupted(decoder, state, *arguments, **keywords):
        if state.seen[0] > 200:
            raise KeyboardInterrupt
        return step(decoder, state, *arguments, **keywords)

    monkeypatch.setattr(Decoder, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        context.feed(TOKENS[1][:600])
    assert_close(context.feed(TOKENS[0][9:12]), truth(TOKENS[0][:12], **options)[-1])


@pytest.mark.parametrize(
    ("call", "argument", "message"),
    [
        ("feed", [], "at least one"),
        ("feed", 3, "not int"),
        ("feed", "text", "holds a str"),
        ("feed", [[1, 2]], "holds a list"),
        ("feed", [1.0], "holds a float"),
        ("feed", [-1], "no token -1"),
        ("feed", [300], "from 0 to 299"),
        ("rewind", 3, "has 2 tokens"),
        ("rewind", -1, "cannot rewind"),
        ("rewind", 1.0, "cannot rewind"),
    ],
)
def test_bad_arguments(tmp_path, call, argument, message):
    decoders.genai(tmp_path)
    context = LanguageModel(tmp_path).context()
    context.feed(np.array([1, 2]))
    with pytest.raises(InputError, match=message):
        getattr(context, call)(argument)
    assert context.tokens == [1, 2]


def test_a_model_pickles_and_a_context_does_not(tmp_path):
    decoders.pair(tmp_path)
    context = pickle.loads(pickle.dumps(LanguageModel(tmp_path))).context()
    assert_close(context.feed([1, 2]), truth([1, 2])[-1])
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(context)


BODY = decoders.embedded() + decoders.counted() + decoders.MASKED + decoders.spelled()


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ([IDS, MASK, PLACES, *PAST, "float[1] heat"], [LOGITS, *PRESENT], "input 'heat'"),
        ([IDS, MASK, PLACES, *PAST], [LOGITS, *PRESENT[:-1]], "input 'past_key_values.1.value'"),
        (
            [IDS, MASK, PLACES, *PAST, "float[b, n, 4] encoder_hidden_states"],
            [LOGITS, *PRESENT],
            "no encoder",
        ),
        (["int64[1, 8] input_ids", MASK, PLACES, *PAST], [LOGITS, *PRESENT], "exactly 8 tokens"),
        ([IDS, MASK, PLACES, *PAST], PRESENT, "no output 'logits'"),
    ],
)
def test_a_graph_that_cannot_be_driven(tmp_path, inputs, outputs, message):
    decoders.save(tmp_path / "model.onnx", inputs, outputs, BODY)
    with pytest.raises(UnsupportedError, match=message):
        LanguageModel(tmp_path)


def test_an_encoder_is_no_language_model(tmp_path):
    decoders.save(tmp_path / "model.onnx", [IDS], ["float[b, n, 16] y"], "y = Gather(words, input_ids)")
    with pytest.raises(UnsupportedError, match=r"no output 'logits'.*'y'"):
        LanguageModel(tmp_path)


def test_a_graph_with_neither_state_nor_earlier_rows_gives_only_the_last_logits(tmp_path):
    body = decoders.counted(past=None) + decoders.embedded(positions="rows")
    body += decoders.spelled(None, allowed="causal", logits="every")
    body += " logits = Slice(every, last, far, ax1)"
    decoders.save(tmp_path / "model.onnx", [IDS], [f"float[batch, 1, {decoders.VOCABULARY}] logits"], body)
    context = LanguageModel(tmp_path).context()
    with pytest.raises(UnsupportedError, match="only the last logits"):
        context.feed_all(TOKENS[0][:3])
    assert_close(context.feed(TOKENS[0][:3]), truth(TOKENS[0][:3])[-1])
