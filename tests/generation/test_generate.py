import logging

import numpy as np
import onnx_ir as ir
import pytest

from sonnx_q import InputError, LanguageModel
from sonnx_q.generation import roles, speculation
from sonnx_q.generation.decoder import Decoder
from sonnx_q.runtime.feeds import Port
from tests.generation import decoders
from tests.generation.decoders import LAYOUTS, greedy, truth, write_json

PROMPTS = [[5, 9, 2, 77, 8, 1, 30], [4], [200, 3, 3], [6, 6, 7]]


@pytest.fixture
def folder(tmp_path):
    decoders.genai(tmp_path)
    return tmp_path


@pytest.fixture
def runs(monkeypatch):
    """The shape of the tokens in each run of a decoder."""
    shapes, step = [], Decoder.step

    def recorded(decoder, state, ids, *arguments, **keywords):
        shapes.append(ids.shape)
        return step(decoder, state, ids, *arguments, **keywords)

    monkeypatch.setattr(Decoder, "step", recorded)
    return shapes


def written(source, prompt=PROMPTS[0], **options):
    return LanguageModel(source).generate(prompt, **options).finish()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_writes_what_each_prompt_would_alone(tmp_path, layout, runs, caplog):
    options = layout(tmp_path) or {}
    alone = [greedy(prompt, 12, **options) for prompt in PROMPTS]
    ends = [alone[0][3], alone[2][6]]  # so the longest leaves first
    wanted = [ids[: min([ids.index(end) for end in ends if end in ids], default=None)] for ids in alone]
    found = LanguageModel(tmp_path).generate_batch(PROMPTS, max_tokens=12, end_tokens=ends)
    assert [each.tokens for each in found] == wanted
    assert [each.finish_reason for each in found] == [
        "end_token" if len(x) < 12 else "max_tokens" for x in wanted
    ]
    cannot = layout in (decoders.unnamed, decoders.stateless, decoders.one_token)
    assert ("cannot take these prompts as one batch" in caplog.text) == cannot
    assert cannot or max(runs)[0] > 2


@pytest.mark.parametrize("layout", [decoders.genai, decoders.optimum, decoders.merged, decoders.hybrid])
def test_guessing_ahead_gives_the_same_tokens(tmp_path, layout, runs, monkeypatch):
    monkeypatch.setattr(speculation, "_MOST_LOST", 100)
    options = layout(tmp_path) or {}
    # Every three of these tokens have a follower to guess, and only the model can tell whether it is right.
    prompt = np.random.default_rng(0).integers(2, size=60).tolist()
    write_json(tmp_path / "generation_config.json", suppress_tokens=list(range(2, decoders.VOCABULARY)))
    ids = list(prompt)
    for _ in range(40):
        ids.append(int(truth(ids, **options)[-1, :2].argmax()))
    lm = LanguageModel(tmp_path)
    context = lm.context()
    assert lm.generate(prompt, context=context, max_tokens=40).finish().tokens == ids[60:]
    assert context.tokens == ids[: len(context)]
    assert ((1, 5) in runs) == (layout is not decoders.hybrid)


def test_guesses_stop_while_they_lose_time():
    lookup, ids, guesses = speculation.PromptLookup(), [1, 2, 3, 4, 1, 2, 3], 0
    for _ in range(1000):
        guess = lookup.guess(ids)
        assert guess in ([], [4, 1, 2, 3])
        lookup.record(bool(guess), tokens=1, seconds=2 if guess else 1)
        guesses += bool(guess)
    assert 10 < guesses <= 21


def test_a_context_is_fed_only_what_is_new(folder, runs):
    lm = LanguageModel(folder)
    context = lm.context()
    first = lm.generate(PROMPTS[0], context=context, max_tokens=3).finish().tokens
    runs.clear()
    prompt = [*PROMPTS[0], first[0], 11, 12]
    assert lm.generate(prompt, context=context, max_tokens=2).finish().tokens == greedy(prompt, 2)
    assert runs == [(1, 2), (1, 1)]
    with pytest.raises(InputError, match="this model's"):
        LanguageModel(folder).generate(prompt, context=context)


def test_the_folders_defaults_and_the_callers(folder):
    plain = greedy(PROMPTS[0], 6)
    write_json(folder / "generation_config.json", max_new_tokens=6, temperature=9.0, top_k=2)
    assert written(folder).tokens == plain
    assert written(folder, top_k=1).tokens == plain
    write_json(folder / "generation_config.json", max_length=13, do_sample=True, temperature=9.0)
    assert written(folder, temperature=0).tokens == plain
    assert written(folder, seed=1).tokens == written(folder, seed=1).tokens != plain
    assert written(folder, seed=1).tokens != written(folder, seed=2).tokens
    write_json(folder / "generation_config.json", eos_token_id=[299, plain[2]])
    assert written(folder).tokens == plain[: plain.index(plain[2])]
    assert written(folder, end_tokens=[], max_tokens=6).tokens == plain
    assert written(folder, max_tokens=0).tokens == []


def test_a_setting_that_is_ignored_is_reported(folder, caplog):
    write_json(folder / "generation_config.json", num_beams=4, no_repeat_ngram_size=0)
    LanguageModel(folder)
    assert caplog.messages == ["the model's folder asks for num_beams=4, which generation ignores"]


def test_the_end_of_the_context(folder, caplog):
    write_json(folder / "config.json", n_positions=10)
    generation = written(folder, max_tokens=50)
    assert (generation.tokens, generation.finish_reason) == (greedy(PROMPTS[0], 4), "context_length")
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    with pytest.raises(InputError, match="11 tokens; the context length is 10"):
        LanguageModel(folder).generate([1] * 11)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": np.nan}, "temperature is nan"),
        ({"top_k": 0.5}, "top_k is 0.5"),
        ({"top_p": 0}, "top_p is 0"),
        ({"min_p": 2}, "min_p is 2"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"seed": "a"}, "seed is 'a'"),
        ({"stop": [""]}, "not empty"),
        ({"stop": "."}, "needs a tokenizer"),
        ({"end_tokens": 2}, "list of token ids"),
        ({"prompt": "text"}, "needs a tokenizer"),
        ({"prompt": ["a", "b"]}, "generate_batch"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(InputError, match=message):
        LanguageModel(folder).generate(**{"prompt": [1]} | options)


def test_a_misspelt_option(folder):
    with pytest.raises(TypeError, match="no option 'max_new_tokens'"):
        written(folder, max_new_tokens=3)


def test_an_encoder_decoder_of_text(tmp_path, runs):
    decoders.encoder_decoder(tmp_path)
    lm, wanted = LanguageModel(tmp_path), [greedy([7], 5, source=source) for source in PROMPTS]
    assert lm.source_shape == (None,)
    assert lm.generate(PROMPTS[0], max_tokens=5).finish().tokens == wanted[0]
    assert [each.tokens for each in lm.generate_batch(PROMPTS, max_tokens=5)] == wanted
    assert runs[-1] == (4, 1)
    context = lm.context(PROMPTS[2])
    for ids in ([1, 2], [3], [4, 5, 6]):
        context.feed(ids)
    for length in (4, 0):
        context.rewind(length)
        logits = context.feed([9])
        np.testing.assert_allclose(logits, truth(context.tokens, source=PROMPTS[2])[-1], atol=2e-4)
    with pytest.raises(InputError, match="needs a source"):
        lm.context()


def test_whispers_prefix_where_only_the_vocabulary_has_it(tmp_path):
    decoders.encoder_decoder(tmp_path, features=True)
    write_json(tmp_path / "config.json", bos_token_id=1)
    names = ["startoftranscript", "en", "fr", "de", "translate", "transcribe", "notimestamps"]
    decoders.add_tokenizer(tmp_path, [f"<|{name}|>" for name in names])
    sound = np.random.default_rng(1).normal(size=(3, decoders.WIDTH))
    language = 259 + truth([258], source=sound)[0, 259:262].argmax()
    assert written(tmp_path, sound, max_tokens=1).prompt_tokens == [258, language, 263, 264]


def test_an_encoder_decoder_of_features_finds_its_language(tmp_path):
    decoders.encoder_decoder(tmp_path, features=True)
    settings = {"lang_to_id": {f"<|{i}|>": i for i in range(20, 30)}, "no_timestamps_token_id": 41}
    write_json(tmp_path / "generation_config.json", forced_decoder_ids=[[1, None], [2, 40]], **settings)
    lm, sound = LanguageModel(tmp_path), np.random.default_rng(0).normal(size=(3, decoders.WIDTH))
    prefix = [7, 20 + truth([7], source=sound)[0, 20:30].argmax(), 40, 41]
    generation = lm.generate(sound, max_tokens=4).finish()
    assert (generation.prompt_tokens, generation.tokens) == (prefix, greedy(prefix, 4, source=sound))
    assert lm.generate(sound[None], prefix=[7, 8], max_tokens=4).finish().tokens == greedy(
        [7, 8], 4, source=sound
    )
    with pytest.raises(InputError, match="'input_features'"):
        lm.generate([1, 2])


def test_a_mask_of_bfloat16_is_added():
    port = Port(ir.val("attention_mask", ir.DataType.BFLOAT16, ["batch", 1, "new", "total"]))
    piece = roles.Piece(np.zeros((1, 2), np.int64), np.zeros(1, np.int64), pads_left=False, rows=1)
    mask = roles.filled(roles.FILLERS["attention_mask"], piece, port).astype(float)
    assert mask.ravel().tolist() == [0, -(2 - 2**-7) * 2.0**127, 0, 0]


def test_a_prompt_past_the_folders_max_length_is_an_error(tmp_path):
    decoders.optimum(tmp_path)
    write_json(tmp_path / "generation_config.json", max_length=3)
    with pytest.raises(InputError, match="max_length is 3"):
        LanguageModel(tmp_path).generate([1, 2, 3])
    assert LanguageModel(tmp_path).generate([1, 2, 3], max_tokens=2).finish().tokens == greedy([1, 2, 3], 2)


def test_an_empty_prefix_in_another_working_directory(tmp_path, monkeypatch):
    decoders.genai(tmp_path / "lm")
    decoders.add_tokenizer(tmp_path / "lm")
    monkeypatch.chdir(tmp_path)
    lm = LanguageModel("lm")
    monkeypatch.chdir(tmp_path / "lm")
    assert lm.generate("a", prefix="", max_tokens=2).finish().tokens == greedy(lm.encode("a"), 2)
