"""Tokenising, templates and detokenising, against transformers."""

import asyncio
import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from framework.checkpoint import fetch_metadata
from framework.frontend.chat.dialect import Dialect
from framework.frontend.chat.messages import Chat
from framework.frontend.chat.template import load_templates
from framework.frontend.detokenizer import Detokenizer
from framework.frontend.errors import RequestError
from framework.frontend.json_input import convert
from framework.frontend.request import Job, Params
from framework.frontend.stops import Stops
from framework.frontend.tokenizer import Tokenizer
from tests.frontend.scripted import ScriptedEngine
from tests.support.checkpoints import write_tokenizer
from tests.support.server import SMOLLM2

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {}}}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
ADDS_BOS = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 0)])
HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [CALL]}]
SAYS_USER = "{% generation %}{{ messages[0].content }}{% endgeneration %}"


def render(folder, template=None, **chat):
    dialect = Dialect(load_templates(folder, Tokenizer(folder), template), "auto", "auto")
    return dialect.render(convert(chat, Chat))


@pytest.mark.parametrize("name", [SMOLLM2, GRANITE])
def test_tokens_and_texts_equal_those_of_transformers(name):
    # The generic class follows tokenizer.json. GPT2Tokenizer drops SmolLM2's rule for digits.
    ours, theirs = Tokenizer(fetch_metadata(name)), PreTrainedTokenizerFast.from_pretrained(name)
    for text in ("Name a fruit.", " añ 龘𓀀\r\n\tz ", "a  12 345", "<|im_end|><|tool_call|>"):
        assert ours.encode(text, True) == theirs.encode(text)
    rng = random.Random(0)
    for skip in (True, False) * 100:
        ids = [rng.randrange(rng.choice([300, 49152])) for _ in range(20)]
        detokenizer, cut = Detokenizer(ours.pieces(skip)), rng.randrange(20)
        text = detokenizer.add(ids[:cut]) + detokenizer.add(ids[cut:]) + detokenizer.flush()
        assert text == theirs.decode(ids, skip, clean_up_tokenization_spaces=False)


def test_a_sentencepiece_vocabulary_keeps_spaces_and_joins_bytes(tmp_path):
    names = ["<unk>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {name: index for index, name in enumerate(names)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    backend.save(str(tmp_path / "tokenizer.json"))
    detokenizer = Detokenizer(Tokenizer(tmp_path).pieces(True))
    pieces = [detokenizer.add([token]) for token in [*backend.encode("a aa 龘").ids, 999]]
    assert pieces == [" a", " a", "a", " ", "", "", "龘", ""]


def test_granites_template_with_tools_and_variables():
    messages, variables = HISTORY[:1], {"controls": {"length": "short"}}
    expected = AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(
        messages, tools=TOOLS, add_generation_prompt=True, tokenize=False, **variables
    )
    chat = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": variables}
    assert render(fetch_metadata(GRANITE), **chat) == expected


def test_f10_one_bos(tmp_path):
    async def main():
        engine = ScriptedEngine(tmp_path, "{{ bos_token }}{{ messages[0].content }}")
        engine.tokenizer._backend.post_processor = ADDS_BOS
        for prompt in ("Hi", convert({"messages": HISTORY[:1]}, Chat)):
            await engine.frontend.submit([Job(prompt=prompt, params=Params())], "")
            assert engine.last.prompt == [0, *engine.tokenizer.encode("Hi", False)]

    asyncio.run(main())


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def test_a_bos_that_only_the_config_asks_for_is_added_once(folder):
    (folder / "tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": "<|bos|>"}')
    plain = Tokenizer(folder).encode("Hi", False)
    assert Tokenizer(folder).encode("Hi", True) == [0, *plain]
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = ADDS_BOS
    backend.save(str(folder / "tokenizer.json"))
    assert Tokenizer(folder).encode("Hi", True) == [0, *plain]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[1].tool_calls[0].function.arguments | tojson }}",
        "{{ '' + messages[1].tool_calls[0].function.arguments }}",
    ],
)
def test_past_arguments_are_given_as_the_template_needs_them(folder, template):
    assert render(folder, template, messages=HISTORY) == '{"a": "é"}'


def test_templates_come_from_files_and_by_name(folder):
    named = [
        {"name": "default", "template": "plain {{ messages[0].content }}"},
        {"name": "tool_use", "template": "{{ tools | length }}"},
    ]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert render(folder, messages=HISTORY) == "plain Hi"
    assert render(folder, messages=HISTORY, tools=TOOLS) == "1"
    (folder / "chat_template.jinja").write_text(SAYS_USER)
    assert render(folder, messages=HISTORY) == "Hi"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_a_template_may_refuse_and_cannot_leave_its_sandbox(folder, template, cause):
    with pytest.raises(RequestError, match=cause):
        render(folder, template, messages=HISTORY)


def test_stops_agree_with_a_search_of_the_whole_text():
    rng = random.Random(0)
    for _ in range(2000):
        text, *strings = ("".join(rng.choices("abc", k=rng.randint(1, n))) for n in (16, 4, 5))
        stops, sent, at = Stops(strings, {}, keep_match=False), "", 0
        while at < len(text) and stops.matched is None:
            size = rng.randint(1, 4)
            sent, at = sent + stops.add(text[at : at + size], armed=True), at + size
        found = [(text.find(each) + len(each), text.find(each)) for each in strings if each in text]
        assert sent + stops.flush() == (text[: min(found)[1]] if found else text)
