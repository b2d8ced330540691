"""Every form's parser and grammar, against replies written out and against `jsonschema`."""

import asyncio
import json
import random
import re

import jsonschema
import pytest
from msgspec import convert

from framework.config.compose import built_in_catalog, compose
from framework.engine.matcher import Vocabulary
from framework.errors import ConfigError
from framework.frontend.chat.dialect import Dialect, check_parser_names
from framework.frontend.chat.messages import Chat
from framework.frontend.chat.reply import THINK, ReplyFormat, ReplyParser
from framework.frontend.chat.template import ChatTemplate
from framework.frontend.chat.tool_forms import write_calls
from framework.frontend.errors import RequestError
from framework.frontend.request import Job, Params
from tests.frontend.replies import accepts, matcher_for, read, read_at_every_split
from tests.frontend.scripted import EOS_ID, VOCABULARY, ScriptedEngine

CATALOG = built_in_catalog()
ARGUMENTS = {"k": 10, "t": "a}b"}
NOTE = {"properties": {"k": {"type": "integer"}, "t": {"type": "string"}}, "required": ["t"]}


def dsml(block, space):
    return (
        f'<｜DSML｜{block}>\n<｜DSML｜{space}invoke name="note">\n'
        f'<｜DSML｜{space}parameter name="k" string="false">10</｜DSML｜{space}parameter>\n'
        f'<｜DSML｜{space}parameter name="t" string="true">a}}b</｜DSML｜{space}parameter>\n'
        f"</｜DSML｜{space}invoke>\n</｜DSML｜{block}>"
    )


# One call, as each family writes it. The forms of JSON objects are in test_tool_calls.py.
REPLIES = {
    "qwen3_xml": (
        "<tool_call>\n<function=note>\n<parameter=k>\n10\n</parameter>\n"
        "<parameter=t>\na}b\n</parameter>\n</function>\n</tool_call>"
    ),
    "mimo": (
        "<tool_call>\n<function=note>\n<parameter=k>10</parameter>\n"
        "<parameter=t>a}b</parameter>\n</function>\n</tool_call>"
    ),
    "glm45": (
        "<tool_call>note\n<arg_key>k</arg_key>\n<arg_value>10</arg_value>\n"
        "<arg_key>t</arg_key>\n<arg_value>a}b</arg_value>\n</tool_call>"
    ),
    "glm47": (
        "<tool_call>note<arg_key>k</arg_key><arg_value>10</arg_value>"
        "<arg_key>t</arg_key><arg_value>a}b</arg_value></tool_call>"
    ),
    "deepseek_v32": dsml("function_calls", ""),
    "deepseek_v4": dsml("tool_calls", ""),
    "deepseek_v41": dsml(" calls", " "),
    "hy_v4": (
        "<tool_calls~><tool_call~>note<arg_key~>k</arg_key~><arg_value~>10</arg_value~>"
        "<arg_key~>t</arg_key~><arg_value~>a}b</arg_value~></tool_call~></tool_calls~>"
    ).replace("~", ":opensource"),
    "minimax_m2": (
        '<minimax:tool_call>\n<invoke name="note">\n<parameter name="k">10</parameter>\n'
        '<parameter name="t">a}b</parameter>\n</invoke>\n</minimax:tool_call>'
    ),
    "minimax_m3": (
        '~<tool_call>\n~<invoke name="note">~<k>10~</k>~<t>a}b~</t>~</invoke>\n~</tool_call>'
    ).replace("~", "]<]minimax[>["),
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.note:0"
        '<|tool_call_argument_begin|>{"k": 10, "t": "a}b"}<|tool_call_end|>'
        "<|tool_calls_section_end|>"
    ),
    "harmony": ' to=functions.note<|channel|>commentary json<|message|>{"k": 10, "t": "a}b"}',
    "muse": (
        ' to=note<|message|><atem:function_calls>\n<atem:invoke name="note">\n'
        '<atem:parameter name="k">10</atem:parameter>\n'
        '<atem:parameter name="t">a}b</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
    ),
    "gemma4": '<|tool_call>call:note{k:10,t:<|"|>a}b<|"|>}<tool_call|>',
    "pythonic": '[note(k=10, t="a}b")]',
    "lfm2": '<|tool_call_start|>[note(k=10, t="a}b")]<|tool_call_end|>',
    "olmo3": '<function_calls>note(k=10, t="a}b")</function_calls>',
}
# What comes before a thought, after it, and before an answer.
FRAMES = {
    "harmony": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>"),
    "gemma4": ("<|channel>thought\n", "<channel|>", ""),
    "hy_v4": ("<think:opensource>", "</think:opensource>", ""),
    "minimax_m3": ("<mm:think>", "</mm:think>", ""),
}


def frame(form):
    return FRAMES.get(form, ("<think>", "</think>", ""))


def expected_for(form, schema=NOTE):
    reasoning = CATALOG.reasoning_form[form] if form in FRAMES else THINK
    return ReplyFormat("maybe", CATALOG.tool_form[form], {"note": schema}, reasoning=reasoning)


def tool(parameters=NOTE, name="note", **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


class Model:
    """`markers` says whether the form's markers are special tokens, added tokens or plain text."""

    def __init__(self, folder, form, markers="special"):
        begin = frame(form)[0]
        template = f"{{{{ messages[0].content }}}}{{{{ {begin!r} if think }}}}"
        template = "{% if tools %}{{ tools[0].function.name }}{% endif %}" + template
        text = write_calls(CATALOG.tool_form[form], [("note", ARGUMENTS)]) + "".join(frame(form))
        tokens = re.findall(r"｜DSML｜|<\|[^<>]+>|<[^<>]+\|>|</?(?:think|tool_call|arg_\w+)>", text)
        tokens += re.findall(r"\]<\]minimax\[>\[|</?mm:think>|</?\w+:opensource>", text)
        tokens = () if markers == "text" else sorted(set(tokens))
        self.engine = ScriptedEngine(folder, template, form, tokens, special=markers == "special")
        self.vocabulary = Vocabulary(folder / "tokenizer.json", VOCABULARY)

    async def submit(self, think=False, answer=None, **fields):
        body = {"messages": [{"role": "user", "content": "Hi"}], **fields}
        chat = convert(body | {"chat_template_kwargs": {"think": think}}, Chat)
        return await self.engine.frontend.submit(
            [Job(prompt=chat, params=Params(**answer or {}))], ""
        )

    async def allows(self, text, **fields):
        await self.submit(**fields)
        return self.accepts(text)

    def accepts(self, text):
        return accepts(self.engine, self.vocabulary, text)

    def sample(self, rng, closers):
        """A random reply within the last request's grammar, or None if it runs on."""
        matcher, tokens, wanted = matcher_for(self.engine, self.vocabulary), [], []
        while not matcher.complete and len(tokens) < 1500:
            assert matcher.error is None, self.engine.tokenizer.decode(tokens, False)
            bits = int.from_bytes(matcher.mask, "little")
            allowed = [token for token in range(VOCABULARY) if bits >> token & 1]
            if EOS_ID in allowed:
                break
            if not wanted and len(allowed) > 100 and rng.random() < 0.3:
                wanted = self.engine.tokenizer.encode(rng.choice(closers), False)
            if wanted and wanted[0] in allowed:
                tokens.append(wanted.pop(0))
            else:
                wanted = []
                tokens.append(rng.choice(allowed))
            matcher.advance(tokens[-1])
        return self.engine.tokenizer.decode(tokens, False) if len(tokens) < 1500 else None


def submitted(folder, form, markers="special", **fields):
    async def main():
        model = Model(folder, form, markers)
        await model.submit(**fields)
        return model

    return asyncio.run(main())


@pytest.mark.parametrize("form", REPLIES)
def test_f9_a_call_is_read_at_every_split(form):
    expected, reply, (begin, end, answer) = expected_for(form), REPLIES[form], frame(form)
    calls = [("note", json.dumps(ARGUMENTS))]
    assert write_calls(expected.form, [("note", ARGUMENTS)]) == reply
    assert read_at_every_split(expected, reply) == ("", "", calls)
    assert read_at_every_split(expected, f"{begin}Hm.{end}{reply}") == ("Hm.", "", calls)
    if form != "pythonic":
        spoken = f"{answer}Let me see.{end if answer else ''}{reply}"
        assert read_at_every_split(expected, spoken) == ("", "Let me see.", calls)
    for text in ("a < b <tool [x] note(1)", "[1, 2]", "[notes]", "note(k=1)", ""):
        assert read_at_every_split(expected, answer + text) == ("", text, [])


@pytest.mark.parametrize("form", REPLIES)
def test_f9_a_call_that_is_cut_never_looks_whole(form):
    reply, whole = REPLIES[form], json.dumps(ARGUMENTS)
    for end in range(len(reply)):
        outcome = read(expected_for(form), [reply[:end]])
        assert read(expected_for(form), [*reply[:end], ""]) == outcome
        parser = ReplyParser(expected_for(form))
        parser.feed(reply[:end], final=True)
        assert all(name == "note" and whole.startswith(text) for name, text in outcome[2])
        assert parser.made_calls == (outcome[2] == [("note", whole)])


@pytest.mark.parametrize(
    ("form", "text", "content", "arguments"),
    [
        (
            "harmony",
            "<|channel|>commentary to=functions.note <|constrain|>json<|message|>{}<|call|>",
            "",
            ["{}"],
        ),
        ("harmony", "<|channel|>final <|constrain|>JSON<|message|>{}", "{}", []),
        ("qwen3_xml", "<function=note><parameter=k>1</parameter></function>", "", ['{"k": 1}']),
        ("qwen3_xml", "<tool_call>oops</tool_call>", "<tool_call>oops</tool_call>", []),
        ("pythonic", "[note(t='''a')''', k=(1,)), note()]", "", ['{"t": "a\')", "k": [1]}', "{}"]),
        ("pythonic", "[note(1 + 1)]", "", ["{1 + 1)"]),
        ("lfm2", "<|tool_call_start|>[note()]<|tool_call_end|>note(k=1)", "note(k=1)", ["{}"]),
        (
            "gemma4",
            "<|tool_call>call:note{k:None}<tool_call|><|tool_response>",
            "",
            ['{"k": null}'],
        ),
    ],
)
def test_what_models_write_besides(form, text, content, arguments):
    calls = [("note", each) for each in arguments]
    assert read_at_every_split(expected_for(form), text) == ("", content, calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "2", "2"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, "2", 2),
        ({"type": "integer"}, "two", "two"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/k"}, "1", 1),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "NaN", "NaN"),
        ({"type": [[], 1]}, "1", 1),
    ],
)
def test_f40_arguments_get_their_types_from_the_schema(schema, text, value):
    parameters = {"properties": {"k": schema}, "$defs": {"code": {"type": "string"}}}
    reply = f"<tool_call>note<arg_key>k</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert read(expected_for("glm47", parameters), [reply])[2] == [
        ("note", json.dumps({"k": value}))
    ]


def test_a_long_string_is_streamed_before_it_ends():
    parser = ReplyParser(expected_for("qwen3_xml"))
    _, _, (delta,) = parser.feed("<tool_call>\n<function=note>\n<parameter=t>\nOnce upon", False)
    assert (delta.name, delta.arguments) == ("note", '{"t": "Once upon')


@pytest.mark.parametrize("form", ["glm45", *FRAMES])
def test_the_parser_says_whether_it_is_inside_a_thought(form):
    parser, (begin, end, answer) = ReplyParser(expected_for(form)), frame(form)
    states = []
    for piece in (begin, "Hm", end, f"{answer}So"):
        parser.feed(piece, final=False)
        states.append(parser.in_thought)
    assert states == [True, True, False, False]


KINDS_OF_MARKERS = [
    "special",
    *(pytest.param(m, marks=pytest.mark.slow) for m in ("added", "text")),
]


@pytest.mark.parametrize("markers", KINDS_OF_MARKERS)
@pytest.mark.parametrize("form", REPLIES)
def test_the_grammar_allows_exactly_well_formed_replies(tmp_path, form, markers):
    async def main():
        allows, reply = Model(tmp_path, form, markers).allows, REPLIES[form]
        begin, end, answer = frame(form)
        thought, wrong = f"{begin}Hm, a < b.{end}", reply.replace("10", "ten")
        required = {"tools": [tool(), tool(None, "now")], "tool_choice": "required"}
        assert await allows(reply, **required)
        assert await allows(thought + reply, **required)  # F43
        assert await allows(thought.removeprefix(begin) + reply, think=True, **required)
        lacking = write_calls(CATALOG.tool_form[form], [("note", {"k": 1})])
        for text in (wrong, lacking, reply.replace("note", "then"), answer + "Hello", ""):
            assert not await allows(text, **required), text
        two = write_calls(CATALOG.tool_form[form], [("now", {}), ("note", ARGUMENTS)])
        assert await allows(two, **required) == (form != "harmony")
        assert not await allows(two, parallel_tool_calls=False, **required)
        assert not await allows(reply, **required | {"tool_choice": tool(None, "now")})

        strict = {"tools": [tool(strict=True)]}
        spoken = [f"{answer}Let me see.{end if answer else ''}{reply}"] * (form != "pythonic")
        for text in (reply, answer + "Hello", thought + reply, f"{thought}{answer}Hi", *spoken):
            assert await allows(text, **strict), text
        assert not await allows(wrong, **strict)

        as_json = {"answer": {"json_schema": {"type": "object"}}}
        for text in (answer + "{}", thought + answer + "{}"):  # F43
            assert await allows(text, **as_json)
            assert await allows(text, tools=[tool()], **as_json)
        assert not await allows(thought + answer + "Hello", **as_json)

    asyncio.run(main())


RICH = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F"]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$|^x[0-9]$"},
        "day": {"type": "string", "format": "date"},
        "text": {"type": "string", "minLength": 1, "maxLength": 6},
        "maybe": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "count": {"type": "integer", "minimum": 1, "maximum": 99},
        "on": {"type": "boolean"},
        "mode": {"type": ["string", "null"], "enum": ["none", "all", None], "maxLength": 4},
        "level": {"enum": ["top", 1, 2]},
        "shape": {"oneOf": [{"type": "integer"}, {"type": "array", "maxItems": 0}]},
        "either": {"anyOf": [{"const": "a"}, {"$ref": "#/$defs/stop"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["unit", "count", "stops"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"at": {"enum": ["x", "y"]}, "next": {"$ref": "#/$defs/stop"}},
            "required": ["at"],
            "additionalProperties": False,
        }
    },
}


@pytest.mark.parametrize("markers", KINDS_OF_MARKERS)
@pytest.mark.parametrize("form", CATALOG.tool_form)
def test_whatever_a_strict_grammar_allows_is_read_as_a_valid_call(tmp_path, form, markers):
    asked, rng = tool(RICH, strict=True), random.Random(0)
    model = submitted(tmp_path, form, markers, think=True, tools=[asked], tool_choice=asked)
    begin, end, _ = frame(form)
    replies = [model.sample(rng, [end]) for _ in range(3 if markers == "special" else 40)]
    assert any(replies)
    for reply in filter(None, replies):
        _, content, calls = read(expected_for(form, RICH), [begin + reply])
        assert (content, [name for name, _ in calls]) == ("", ["note"]), reply
        jsonschema.validate(
            json.loads(calls[0][1]), RICH, format_checker=jsonschema.FormatChecker()
        )


BEYOND_GRAMMARS = [
    ({"type": "string", "format": "path"}, "a"),
    ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1]),
    ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"a": 1}),
    ({"type": "integer", "not": {"const": 2}}, 1),
    ({"type": "string", "pattern": "^(?!b)a"}, "a"),
    ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5),
]


@pytest.mark.parametrize("form", ["hermes", "qwen3_xml", "gemma4", "lfm2", "minimax_m3"])
def test_f42_a_lax_tool_is_held_to_what_can_be_enforced(tmp_path, form):
    async def main():
        model = Model(tmp_path, form)
        for odd, value in BEYOND_GRAMMARS:
            schema = {"properties": {"a": odd, "k": {"type": "integer"}}, "required": ["a", "k"]}
            good, bad = (
                write_calls(CATALOG.tool_form[form], [("note", {"a": value, "k": k})])
                for k in (1, "one")
            )
            for fields in (
                {"tools": [tool(schema)], "tool_choice": "required"},
                {"tools": [tool(schema), tool(name="other", strict=True)]},
                {"tools": [tool(schema)], "answer": {"json_schema": {"type": "object"}}},
            ):
                assert await model.allows(good, **fields), odd
                assert not await model.allows(bad, **fields), odd
            with pytest.raises(
                RequestError, match=r"tools: the schema of .note. cannot"
            ) as refusal:
                await model.submit(tools=[tool(schema, strict=True)])
            assert not re.search(r"%json|start:|x-guidance", str(refusal.value))

    asyncio.run(main())


@pytest.mark.parametrize("form", ["hermes", "qwen3_xml", "gemma4", "lfm2", "minimax_m3"])
def test_a_tool_may_take_any_arguments(tmp_path, form):
    reply = write_calls(CATALOG.tool_form[form], [("note", {"a": [1, {"b": "c"}], "d": "e"})])
    fields = {"tools": [tool({"type": "object"})], "tool_choice": "required"}
    assert submitted(tmp_path, form, **fields).accepts(reply)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["qwen3_xml", "gemma4", "minimax_m3"])
def test_many_tools_with_many_arguments_stay_within_the_parsers_limits(tmp_path, form):
    schema = {"properties": {f"p{index}": {"type": "string"} for index in range(20)}}
    schemas = [{"properties": schema["properties"] | {f"q{n}": {}}} for n in range(128)]
    tools = [tool(each, f"note{index}") for index, each in enumerate(schemas)]
    reply = write_calls(CATALOG.tool_form[form], [("note7", {"p3": "a", "q7": 1})])
    assert submitted(tmp_path, form, tools=tools, tool_choice="required").accepts(reply)


@pytest.mark.parametrize("form", ["hermes", *FRAMES])
def test_a_thought_is_closed_at_its_budget(tmp_path, form):
    async def main():
        model, (begin, end, answer) = Model(tmp_path, form), frame(form)
        thought = "a 龘 < b"
        count = len(model.engine.tokenizer.encode(thought, False))
        reply = f"{thought}{end}{answer}Hello"
        for field in ("thinking_budget", "thinking_token_budget"):
            assert await model.allows(reply, think=True, **{field: count})
            assert not await model.allows(reply, think=True, **{field: count - 1})
        assert await model.allows(begin + reply, thinking_budget=30000)
        assert not await model.allows(begin + reply, thinking_budget=count - 1)
        assert await model.allows(f"{answer}Hello", thinking_budget=0)
        assert await model.allows(f"{end}{answer}Hello", think=True, thinking_budget=0)
        call = write_calls(CATALOG.tool_form[form], [("note", ARGUMENTS)])
        assert await model.allows(
            thought + end + call, think=True, thinking_budget=99, tools=[tool()]
        )
        await model.submit(thinking_budget=-1)
        assert model.engine.last.grammar is None
        with pytest.raises(RequestError, match="thinking_budget: must be a count"):
            await model.submit(thinking_budget=-2)

    asyncio.run(main())


def test_a_budget_is_refused_if_it_cannot_be_counted(tmp_path):
    with pytest.raises(RequestError, match="thinking_budget: needs </think> to be a token"):
        submitted(tmp_path, "hermes", "text", thinking_budget=5)


def test_a_user_adds_a_form_in_yaml(tmp_path):
    (tmp_path / "tool_form").mkdir()
    file = tmp_path / "tool_form" / "mine.yaml"
    file.write_text(
        'style: tags\ncall: "<use {name}>{arguments}</use>"\n'
        'argument: "<arg {key}>{value}</arg>"\nopeners: ["<use "]\n'
    )
    source = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<use {{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
        "<arg {{ k }}>{{ v }}</arg>{% endfor %}</use>{% endfor %}{% endfor %}"
    )
    templates, catalog = {"default": ChatTemplate(source, {})}, compose([], [tmp_path]).catalog
    check_parser_names("mine", "auto", catalog)
    assert Dialect(templates, "auto", "auto").form is None
    form = Dialect(templates, "auto", "auto", catalog).form
    outcome = read_at_every_split(
        ReplyFormat("no", form, {"note": NOTE}), "<use note><arg k>1</arg></use>"
    )
    assert outcome == ("", "", [("note", '{"k": 1}')])
    file.write_text('style: json\ncall: "<use>{arguments}"\nopeners: ["<use>"]\n')
    with pytest.raises(ConfigError, match=r"tool_form/mine\.yaml: call must hold"):
        compose([], [tmp_path])
