"""Tool calls and reasoning in each family's form, wherever the text is cut."""

import asyncio
import json
import re

import pytest

from framework.config.compose import built_in_catalog
from framework.engine.matcher import Vocabulary
from framework.frontend.chat.dialect import Dialect
from framework.frontend.chat.reply import ReplyFormat
from framework.frontend.chat.template import ChatTemplate
from framework.frontend.chat.tool_forms import write_calls
from framework.server.openai.chat import ChatCompletions
from tests.frontend.replies import accepts, read_at_every_split
from tests.frontend.scripted import VOCABULARY, ScriptedEngine

TOOL_FORMS = built_in_catalog().tool_form
NOTE = r'{"t": "a}\"b", "k": 10}'
CALLS = [("now", "{}"), ("note", NOTE)]
OBJECTS = ['{"name": "now", "arguments": {}}', f'{{"name": "note", "arguments": {NOTE}}}']
# Written out as each family's own template writes them.
REPLIES = {
    "hermes": "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in OBJECTS),
    "llama3": "; ".join(OBJECTS).replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{', '.join(OBJECTS)}]",
    "mistral_v11": f"[TOOL_CALLS]now[ARGS]{{}}[TOOL_CALLS]note[ARGS]{NOTE}",
    "granite": f"<|tool_call|>[{', '.join(OBJECTS)}]",
    "deepseek_v3": (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```"
        f"<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>note\n```json\n{NOTE}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek_v31": (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
        f"<｜tool▁call▁begin｜>note<｜tool▁sep｜>{NOTE}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
}
NOTE_SCHEMA = {"properties": {"t": {"type": "string"}, "k": {"type": "integer"}}, "required": ["t"]}
TOOLS = [
    {"type": "function", "function": {"name": "now"}},
    {"type": "function", "function": {"name": "note", "parameters": NOTE_SCHEMA}},
]
THINKER = "{{ messages[0].content }}{{ '<think>' if think }}{# </think> #}"


def parsed(text, form=None, thinking="no", parallel=True):
    schemas = {"now": {}, "note": NOTE_SCHEMA}
    return read_at_every_split(ReplyFormat(thinking, TOOL_FORMS.get(form), schemas, parallel), text)


@pytest.mark.parametrize("form", REPLIES)
def test_f9_two_calls_split_everywhere(form):
    reply = REPLIES[form]
    assert parsed(reply, form) == ("", "", CALLS)
    assert parsed(reply, form, parallel=False) == ("", "", CALLS[:1])
    assert parsed(f"<think>\nHm.\n</think>\n\n{reply}\n", form, "maybe") == ("Hm.", "", CALLS)
    opener = "<|python_tag|>" if form == "llama3" else ""
    assert parsed(f"Let me see.\n\n{opener}{reply}", form) == ("", "Let me see.", CALLS)
    assert (
        write_calls(TOOL_FORMS[form], [(name, json.loads(text)) for name, text in CALLS]) == reply
    )
    for end in range(len(reply)):
        calls = parsed(reply[:end], form)[2] if end % 7 == 0 else []
        assert all(dict(CALLS)[name].startswith(arguments) for name, arguments in calls)


@pytest.mark.parametrize("form", REPLIES)
@pytest.mark.parametrize(
    "text",
    [
        "a < b <tool [TOOL ",
        '{"name": "Ada", "age": 3}',
        '{"a": 1} and',
        " [1, 2]",
        "",
        "\n",
        "{",
        ", so",
    ],
)
def test_other_text_is_left_whole(form, text):
    assert parsed(text, form) == ("", text, [])


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (
            "hermes",
            '<tool_call>{"arguments": {"k": 1}, "name": "note"}</tool_call>',
            "",
            [("note", '{"k": 1}')],
        ),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>Done.', "Done.", CALLS[:1]),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{}"}', "", CALLS[:1]),
        ("hermes", "See <tool_call>oops</tool_call>", "See <tool_call>oops</tool_call>", []),
        ("hermes", '<tool_call>{"name": 7}', '<tool_call>{"name": 7}', []),
        ("llama3", '{"type": "function", "name": "now", "parameters": {}}', "", CALLS[:1]),
        ("granite", f"[{OBJECTS[0]}]", "", CALLS[:1]),
        ("mistral", f"[TOOL_CALLS] [{OBJECTS[0]}]", "", CALLS[:1]),
        ("mistral_v11", "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", "", CALLS[:1]),
    ],
)
def test_what_models_write_besides(form, text, content, calls):
    assert parsed(text, form) == ("", content, calls)


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        ("maybe", "<think>\na </ b\n\nc\n</think>\n\nSo.", "a </ b\n\nc", "So."),
        ("maybe", "No <think> here", "", "No <think> here"),
        ("maybe", "<thin", "", "<thin"),
        ("maybe", "<think>cut </thi", "cut </thi", ""),
        ("begun", "Well.</think>Yes </think>", "Well.", "Yes </think>"),
        ("begun", "<think>Again</think>", "Again", ""),
    ],
)
def test_reasoning(thinking, text, reasoning, content):
    assert parsed(text, thinking=thinking) == (reasoning, content, [])


@pytest.mark.parametrize("form", REPLIES)
def test_a_template_that_only_mentions_a_form_picks_it(form):
    header = "<|start_header_id|>" if form == "llama3" else ""
    template = ChatTemplate(f"{{# {header}{REPLIES[form]} #}}", {})
    assert Dialect({"default": template}, "auto", "auto").form == TOOL_FORMS[form]


def engine_for(folder, form, markers):
    """`markers` says whether the form's markers are special tokens, added tokens or plain text."""
    found = re.findall(r"<[^<>]+>|\[[A-Z_]+\]", REPLIES[form] + "<think></think><|python_tag|>")
    tokens = () if markers == "text" else sorted(set(found))
    return ScriptedEngine(folder, THINKER, form, tokens, special=markers == "special")


def exchange_for(engine, think=False, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, **fields}
    return ChatCompletions(engine.frontend, body | {"chat_template_kwargs": {"think": think}}, "id")


@pytest.mark.parametrize("form", REPLIES)
def test_f9_markers_that_are_special_tokens_reach_the_parser(tmp_path, form):
    async def main():
        engine = engine_for(tmp_path, form, "special")
        exchange = exchange_for(engine, think=True)
        call = await exchange.submit()
        engine.step(f"Hm.</think>{REPLIES[form]}<|eos|>", "stop")
        return exchange.whole(call, await call.collect())["choices"][0]

    choice = asyncio.run(main())
    message = choice["message"]
    assert [tuple(call["function"].values()) for call in message["tool_calls"]] == CALLS
    assert (message["content"], message["reasoning_content"]) == (None, "Hm.")
    assert choice["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("markers", ["special", "added", "text"])
@pytest.mark.parametrize("form", REPLIES)
def test_the_grammar_allows_exactly_well_formed_replies(tmp_path, form, markers):
    async def main():
        engine = engine_for(tmp_path, form, markers)
        vocabulary = Vocabulary(tmp_path / "tokenizer.json", VOCABULARY)

        async def allows(text, **fields):
            await exchange_for(engine, **fields).submit()
            return accepts(engine, vocabulary, text)

        reply, wrong = REPLIES[form], REPLIES[form].replace("10", '"ten"')
        assert await allows(reply, tool_choice="required")
        assert await allows(f"Hm, a < b.</think>\n\n{reply}", tool_choice="required", think=True)
        for text in (wrong, reply.replace("now", "then"), "Hello", ""):
            assert not await allows(text, tool_choice="required")
        assert not await allows(reply, tool_choice="required", parallel_tool_calls=False)

        strict = [
            TOOLS[0],
            {"type": "function", "function": TOOLS[1]["function"] | {"strict": True}},
        ]
        for text in (reply, "Hello", f"<think>Hm</think>{reply}"):
            assert await allows(text, tools=strict), text
        assert not await allows(wrong, tools=strict)

        as_json = {"response_format": {"type": "json_object"}}
        assert await allows(("<|python_tag|>" if form == "llama3" else "") + reply, **as_json)
        assert await allows(json.dumps({"name": 1}), **as_json)
        for answer in (as_json, {"regex": "\\{\\}"}, {"grammar": 'root ::= "{}"'}):
            assert await allows("Hm</think>{}", tools=[], think=True, **answer)
            assert not await allows("Hm</think>Hello", tools=[], think=True, **answer)

    asyncio.run(main())
