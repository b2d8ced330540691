"""Grammars, schemas and forced tool calls, against jsonschema."""

import json
import re

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.server.conftest import LONG_CONTEXT
from tests.server.routes import CHAT, ask, every_route
from tests.server.test_openai import chat
from tests.support.server import Server, assert_refused


def record(**properties):
    required = list(properties)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


TEXT, WHOLE, FLAG = {"type": "string", "maxLength": 6}, {"type": "integer"}, {"type": "boolean"}
SCHEMAS = [
    {"type": "object"},
    FLAG,
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "integer", "minimum": -17, "exclusiveMaximum": 230},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"enum": ["red", "grün", 3, None, {"a": [1]}]},
    {"const": {"quote": 'a"b\\c'}},
    record(x={"type": "number", "minimum": 0.5, "maximum": 1.5}),
    record(name=TEXT, age=WHOLE),
    record(inner=record(deep=record(flag=FLAG))),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}),
    record(host={"type": "string", "format": "ipv4"}),
    record(**{"naïve key": {"type": ["string", "null"], "maxLength": 3}}),
    record(a=FLAG, b=TEXT) | {"required": ["b"]},
    {"type": "array", "items": WHOLE, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [FLAG, TEXT], "items": False, "minItems": 2},
    {"type": "array", "items": record(k=FLAG), "maxItems": 2},
    {"anyOf": [record(cat=FLAG), record(dog=TEXT)]},
    {"oneOf": [record(kind={"const": "a"}, n=WHOLE), record(kind={"const": "b"})]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"type": "object", "additionalProperties": FLAG, "maxProperties": 2},
    {
        "$defs": {"node": record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})},
        "$ref": "#/$defs/node",
    },
    {"type": "object", "patternProperties": {"^x[0-9]$": FLAG}, "additionalProperties": False},
]
TOOLS = [
    {"type": "function", "function": {"name": "now"}},
    {"type": "function", "function": {"name": "note", "parameters": record(t=TEXT, k=FLAG)}},
]


@pytest.fixture(scope="module")
def to_the_point(tiny):
    """A bias that makes a random model close what it opens."""

    def ids(text):
        return tiny.ok("/tokenize", {"prompt": text})["tokens"]

    return dict.fromkeys(ids('"]},'), 4) | dict.fromkeys(ids(" \n\t\r"), -4) | {1: 6}


def test_sampled_replies_validate_under_their_schemas(tiny, to_the_point):
    pending = [
        tiny.send(
            CHAT,
            {
                "messages": [{"role": "user", "content": "Go"}],
                "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
                "logit_bias": to_the_point,
                "n": 8,
                "seed": seed,
                "max_tokens": 150,
            },
        )
        for seed, schema in enumerate(SCHEMAS)
    ]
    stopped = []
    for schema, each in zip(SCHEMAS, pending, strict=True):
        choices = each.finish().json["choices"]
        texts = [c["message"]["content"] for c in choices if c["finish_reason"] == "stop"]
        assert len(choices) == 8 and texts, schema
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        stopped += texts
    assert len(SCHEMAS) * 8 == 200 and len(stopped) >= 180 and len(set(stopped)) >= 100


def test_the_trained_model_writes_a_json_object(smol):
    messages = [{"role": "user", "content": 'Reply with {"ok": true}'}]
    reply = chat(
        smol, messages, response_format={"type": "json_object"}, temperature=0, max_tokens=30
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@every_route
@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "yes|no"},
        {"regex": "yes|no", "ignore_eos": True},
        {"grammar": 'root ::= "yes" | "no"'},
        {"grammar": 'start: "yes" | "no"'},
    ],
)
def test_f23_each_choice_follows_the_grammar(tiny, route, fields):
    answers = ask(tiny, route, stream=True, n=4, **fields)
    assert len(answers) == 4
    assert {(each.text, each.reason) for each in answers} <= {("yes", "stop"), ("no", "stop")}


@pytest.mark.parametrize(
    ("choice", "names"),
    [("required", {"now", "note"}), ({"type": "function", "function": {"name": "note"}}, {"note"})],
)
def test_a_forced_call_is_well_formed_streamed_or_not(tiny, to_the_point, choice, names):
    options = {"tools": TOOLS, "tool_choice": choice, "logit_bias": to_the_point, "n": 6, "seed": 0}
    state = ChatCompletionStreamState()
    for chunk in chat(tiny, stream=True, **options):
        state.handle_chunk(chunk)
    streamed = sorted(state.get_final_completion().choices, key=lambda each: each.index)
    called = set()
    for whole, pieced in zip(chat(tiny, **options).choices, streamed, strict=True):
        assert whole.finish_reason == pieced.finish_reason == "tool_calls"
        assert whole.message.content is None and not pieced.message.content
        for call, twin in zip(whole.message.tool_calls, pieced.message.tool_calls, strict=True):
            name, arguments = call.function.name, call.function.arguments
            assert (twin.function.name, twin.function.arguments) == (name, arguments)
            jsonschema.validate(
                json.loads(arguments), record() if name == "now" else record(t=TEXT, k=FLAG)
            )
            called.add(name)
    assert called == names


@pytest.mark.parametrize("stream", [False, True])
def test_f9_a_call_that_is_cut_short_ends_with_length(tiny, stream):
    named = {"type": "function", "function": {"name": "note"}}
    reply = chat(tiny, tools=TOOLS, tool_choice=named, max_tokens=47, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    calls = [
        c for each in choices for c in (each.delta if stream else each.message).tool_calls or ()
    ]
    assert choices[-1].finish_reason == "length" and calls[0].function.name == "note"
    assert "".join(call.function.arguments for call in calls) == '{"t":'


@pytest.mark.slow
def test_granite_chooses_to_call_a_tool():
    weather = {"name": "get_weather", "description": "The current weather in a city"}
    tools = [{"type": "function", "function": weather | {"parameters": record(city=TEXT)}}]
    messages = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    with Server(
        "model.path=ibm-granite/granite-3.1-1b-a400m-instruct", "model.max_len=1024"
    ) as server:
        (choice,) = chat(
            server.ready(), messages, tools=tools, temperature=0, max_tokens=60
        ).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Paris"}


def test_a_tool_round_trip_with_the_trained_model(smol):
    city = record(city={"enum": ["Paris", "Rome"]})
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"tools": tools, "temperature": 0, "parallel_tool_calls": False, "max_tokens": 40}
    message = chat(smol, messages, tool_choice="required", **options).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    reply = chat(
        smol, messages, **options | {"max_tokens": 1}, extra_body={"return_token_ids": True}
    )
    prompt = smol.ok("/detokenize", {"tokens": reply.prompt_token_ids})["text"]
    assert re.search(r'"name": "weather".*\{"city": "Paris"\}.*Sunny', prompt, re.DOTALL)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        (
            {
                "tools": [
                    {
                        "type": "function",
                        "function": {"name": "a", "parameters": record(x={"type": "colour"})},
                    }
                ]
            },
            "tools",
        ),
    ],
)
def test_bad_tools(tiny, fields, name):
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": TOOLS,
        "tool_choice": "required",
    }
    assert_refused(tiny.post(CHAT, body | fields), name)


def test_drafts_change_no_forced_call(tiny, to_the_point, checkpoints):
    def calls(server):
        reply = chat(
            server, tools=TOOLS, tool_choice="required", logit_bias=to_the_point, n=4, seed=0
        )
        made = (choice.message.tool_calls for choice in reply.choices)
        return [[call.function for call in each] for each in made], reply.usage.completion_tokens

    drafts = ("speculative=ngram", "speculative.adaptive=false", *LONG_CONTEXT)
    with Server(f"model.path={checkpoints('qwen3_moe')}", *drafts) as server:
        assert calls(server.ready()) == calls(tiny)
        assert server.metrics()["accepted_tokens_total"] > 20
