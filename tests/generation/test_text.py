import json
import sys

import pytest

from sonnx_q import InputError, InvalidModelError, LanguageModel, UnsupportedError
from tests.generation.decoders import BEGIN, END, scripted, write_json

HELLO = [{"role": "user", "content": "hi"}]


def pieces(folder, prompt, answer, **options):
    lm = LanguageModel(scripted(folder, [*prompt.encode(), *answer]))
    generation = lm.generate(prompt, **options)
    found = list(generation)
    assert generation.text == "".join(found)
    return found, generation.finish_reason


@pytest.mark.parametrize("prompt", ["abcde", "é😀", "語"])
def test_no_piece_splits_a_character(tmp_path, prompt):
    assert pieces(tmp_path, prompt, "a語😀é".encode()) == (["a", "語", "😀", "é"], "end_token")
    assert pieces(tmp_path, prompt, "a語😀".encode(), max_tokens=6) == (["a", "語"], "max_tokens")


def test_spaces_survive_the_prompt_and_special_tokens(tmp_path):
    assert pieces(tmp_path, "a", [260, BEGIN, BEGIN, 261])[0] == [" w260", " w261"]


@pytest.mark.parametrize(
    ("stop", "wanted", "reason"),
    [
        ("cd", "abc ab", "stop"),
        (["de", "bcd"], "abc a", "stop"),
        ("def!", "abc abcdef", "end_token"),
        ("<s>", "abc abcde", "end_token"),
    ],
)
def test_stop_strings(tmp_path, stop, wanted, reason):
    found, why = pieces(tmp_path, ">", [*b"abc abcde", BEGIN, *b"f"], stop=stop)
    assert ("".join(found), why) == (wanted, reason)


def test_a_stop_string_inside_one_token(tmp_path):
    assert pieces(tmp_path, ">", [260, 261], stop="26") == ([" w"], "stop")


@pytest.mark.parametrize("place", ["tokenizer_config", "named", "chat_template.json", "chat_template.jinja"])
def test_the_chat_template(tmp_path, place):
    settings = json.loads((scripted(tmp_path, [0]) / "tokenizer_config.json").read_text())
    template = settings.pop("chat_template")
    if place == "chat_template.jinja":
        (tmp_path / place).write_text(template.replace("\n", "\r\n"), "utf-8-sig")
    elif place == "chat_template.json":
        write_json(tmp_path / place, chat_template=template)
    else:
        named = [{"name": "rag", "template": ""}, {"name": "default", "template": template}]
        settings["chat_template"] = named if place == "named" else template
    write_json(tmp_path / "tokenizer_config.json", **settings)
    lm = LanguageModel(tmp_path)
    assert lm.encode(HELLO) == [BEGIN, *b"user: hi", END, 10, BEGIN, *b"assistant:"]
    generation = lm.generate(HELLO, template_variables={"speaker": "cat"}).finish()
    assert lm.decode(generation.prompt_tokens) == "user: hi\ncat:"
    with pytest.raises(InputError, match="refuses these messages: no tools"):
        lm.generate([{"role": "tool", "content": ""}])
    with pytest.raises(InputError, match="'role'"):
        lm.generate([{"content": ""}])


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", InputError, "unsafe"),
        ("{{ messages.append(1) }}", InputError, "unsafe"),
        ("{% include 'tokenizer.json' %}", InputError, "fails on these messages"),
        ("\n{% if %}", InvalidModelError, "line 2"),
    ],
)
def test_a_template_stays_in_its_sandbox(tmp_path, template, error, message):
    (scripted(tmp_path, [0]) / "chat_template.jinja").write_text(template)
    with pytest.raises(error, match=message):
        LanguageModel(tmp_path).generate(HELLO)


def test_json_in_a_template_is_not_escaped_for_html(tmp_path):
    (scripted(tmp_path, [0]) / "chat_template.jinja").write_text("{{ tools | tojson(indent=none) }}")
    assert (
        bytes(LanguageModel(tmp_path).encode(HELLO, {"tools": {"b": "<é>", "a": 1}}))
        == '{"b": "<é>", "a": 1}'.encode()
    )


def test_missing_and_broken_files(tmp_path):
    (scripted(tmp_path, [0]) / "tokenizer_config.json").unlink()
    with pytest.raises(InputError, match="no chat template"):
        LanguageModel(tmp_path).generate(HELLO)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InvalidModelError, match=r"cannot read .*tokenizer\.json"):
        LanguageModel(tmp_path).generate("text")


def test_token_ids_need_no_extra(tmp_path, monkeypatch):
    for module in ("tokenizers", "jinja2", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, module, None)
    lm = LanguageModel(scripted(tmp_path, [1, 2, 3]))
    assert lm.context().feed([1]).argmax() == 2
    generation = lm.generate([1], max_tokens=2).finish()
    assert generation.tokens == [2, 3]
    for call in (lambda: generation.text, lambda: lm.generate("text"), lambda: LanguageModel("owner/name")):
        with pytest.raises(UnsupportedError, match=r"extra \[text\]"):
            call()
