"""Stops beside thoughts, special tokens and spaces, template files and truncation."""

import asyncio
import json
from dataclasses import replace

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from framework.errors import ConfigError
from framework.frontend.chat.messages import Chat
from framework.frontend.chat.template import load_templates
from framework.frontend.chat.tool_parser import CallDelta
from framework.frontend.choice import Delta
from framework.frontend.json_input import convert
from framework.frontend.options import ChatExtras
from framework.frontend.prompts import encode_prompt
from framework.frontend.reply_view import ReplyView
from framework.frontend.request import Job, Params
from framework.frontend.tokenizer import Tokenizer
from framework.protocol import TokenLogprobs
from framework.server.openai.chat import ChatCompletions
from framework.server.openai.completions import Completions
from tests.frontend.scripted import ScriptedEngine
from tests.support.checkpoints import CHAT_TEMPLATE, write_tokenizer

HI = [{"role": "user", "content": "Hi"}]
THINKER = CHAT_TEMPLATE + "{# <think> </think> #}"


@pytest.fixture
def scripted(tmp_path):
    """Makes an engine on a loop that lasts for the test."""

    async def make(*arguments, **keywords):
        engine = ScriptedEngine(tmp_path, *arguments, **keywords)
        engine.run = runner.run
        return engine

    with asyncio.Runner() as runner:
        yield lambda *arguments, **keywords: runner.run(make(*arguments, **keywords))


def answer(engine, route, body, reply, **output):
    async def main():
        exchange = route(engine.frontend, body, "id")
        call = await exchange.submit()
        engine.step(reply, "length", **output)
        await call.wait()
        return exchange.whole(call, call.read())["choices"][0]

    return engine.run(main())


def test_f43_a_stop_string_inside_the_thought_does_not_end_the_reply(scripted):
    body = {"messages": HI, "stop": ["END", ">"]}
    reply = "<think>the END of it</think>An answer END more"
    choice = answer(scripted(THINKER), ChatCompletions, body, reply)
    assert choice["message"]["reasoning"] == "the END of it"
    assert (choice["message"]["content"], choice["finish_reason"]) == ("An answer ", "stop")


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, {"reasoning": "why", "reasoning_content": "why", "content": "so"}),
        ({"include_reasoning": False}, {"content": "so"}),
        ({"separate_reasoning": False}, {"content": "<think>\nwhy\n</think>\n\nso"}),
    ],
)
def test_the_thought_is_shown_as_the_request_asks(scripted, fields, shown):
    engine, body = scripted(THINKER), {"messages": HI} | fields
    message = answer(engine, ChatCompletions, body, "<think>why</think>so")["message"]
    assert message == {"role": "assistant"} | shown


@pytest.mark.parametrize(
    ("finish", "calls", "end"),
    [
        ("stop", [], "\n</think>\n\n"),
        ("length", [CallDelta(0, "id", "now")], "\n</think>\n\n"),
        ("length", [], ""),
        ("abort", [], ""),
    ],
)
def test_a_thought_inside_the_content_is_closed_only_if_it_ended(finish, calls, end):
    view = ReplyView(ChatExtras(separate_reasoning=False), convert({"messages": HI}, Chat))
    assert view(Delta(None, True, [], [], "", finish, "why", calls)) == ("", f"<think>\nwhy{end}")


def test_f44_a_sentencepiece_reply_starts_without_a_space(scripted, tmp_path):
    engine = scripted()
    vocabulary = {name: index for index, name in enumerate(["<unk>", "</s>", "▁", "a", "▁a"])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    object.__setattr__(engine.frontend.model, "tokenizer", Tokenizer(tmp_path))
    assert answer(engine, ChatCompletions, {"messages": HI}, [4, 4])["message"]["content"] == "a a"
    assert answer(engine, Completions, {"prompt": "a"}, [4, 4])["text"] == " a a"


def test_f44_text_offsets_skip_an_added_bos(scripted):
    engine = scripted()
    adds_bos = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    engine.tokenizer._backend.post_processor = adds_bos
    score = TokenLogprobs(logprob=-1.0, top_ids=[], top_logprobs=[], requested=[])
    body = {"prompt": "Hi", "echo": True, "logprobs": 0}
    choice = answer(
        engine, Completions, body, "yo", logprobs=[score] * 2, prompt_logprobs=[score] * 2
    )
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("Hiyo", [0, 0, 1, 2, 3])


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_f44_a_spelt_control_token_stays_text_on_request(scripted, special, role):
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    engine = scripted(template, markers=["<|end|>"], special=special)
    model, (control,) = engine.frontend.model, engine.tokenizer.encode("<|end|>", False)
    chat = convert({"messages": [*HI, {"role": role, "content": "a<|end|>b"}]}, Chat)
    job = Job(prompt=chat, params=Params())
    real = encode_prompt(job, model, 4096).ids
    escaped = encode_prompt(job, replace(model, escape_special_tokens=True), 4096).ids
    assert (real.count(control), escaped.count(control)) == (3, 2)
    assert engine.tokenizer.decode(escaped, False) == engine.tokenizer.decode(real, False)


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_f45_a_template_may_come_in_json(tmp_path, start):
    write_tokenizer(tmp_path)
    file = tmp_path / "mine.json"
    file.write_text(start + json.dumps({"chat_template": CHAT_TEMPLATE}) + "\r\n")
    templates = load_templates(tmp_path, Tokenizer(tmp_path), str(file))
    assert templates["default"].render({"messages": HI}) == "user: Hi\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.jinja", "404: Not Found"), ("a.jinja", ""), ("a.json", "{}"), ("a.json", "404: Not")],
)
def test_f45_a_template_that_drops_the_users_message_stops_start_up(tmp_path, name, text):
    write_tokenizer(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=r"model\.chat_template"):
        load_templates(tmp_path, Tokenizer(tmp_path), str(tmp_path / name))


def test_truncation_to_what_fits(scripted):
    model = scripted().frontend.model
    job = Job(prompt=list(range(100)), params=Params(truncate_prompt_tokens=-1, max_tokens=10))
    assert encode_prompt(job, model, 64).ids == list(range(46, 100))
