"""The chat templates that the `trl` package publishes: rendered, picked and read back."""

import ast
import json
from contextlib import suppress
from functools import cache

import pytest
from msgspec import convert
from transformers.utils.chat_template_utils import render_jinja_template

from framework.frontend.chat.dialect import Dialect
from framework.frontend.chat.messages import Chat
from framework.frontend.chat.template import ChatTemplate
from framework.frontend.errors import RequestError
from tests.frontend.replies import read_at_every_split
from tests.support.chat_templates import TRL, chat_template

SOURCES = [file.stem for file in sorted((TRL / "chat_templates").glob("*.jinja"))]
TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>"}
# One template of each form, and the form that its model's makers describe.
PICKS = {
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
    "deepseekv4_1_flash": "deepseek_v41",
    "gemma4": "gemma4",
    "glm4moe": "glm45",
    "glm5_3": "glm47",
    "gptoss": "harmony",
    "lfm2_2_5_v3": "lfm2",
    "llama3_1": "llama3",
    "mistral_medium_3_5": "mistral_v11",
    "muse_glimmer": "muse",
    "olmo3_instruct": "olmo3",
    "qwen3": "hermes",
    "qwen3_coder": "qwen3_xml",
    "qwen3_6": "qwen3_xml",
    "gemma": "hermes",
    "phi3": "hermes",
    "granite": "granite",
    "hy_v4": "hy_v4",
    "kimi_k2": "kimi_k2",
    "llama4": "llama4_json",
    "mimo": "mimo",
    "minimax_m2": "minimax_m2",
    "minimax_m3": "minimax_m3",
}
# Inkling and MiniCPM5 have forms of their own. These of LFM2 show none, or leave quotes unescaped.
UNREADABLE = ("inkling", "minicpm5", "lfm2", "lfm2_v3", "lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")
QUICK = ("gemma", "gemma4", "glm4moe", "gptoss", "llama3_1", "phi3", "qwen3_coder")
EVERY = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SOURCES]

ARGUMENTS = {
    "note": " a <b> 'c' \"é龘\" \\n, (d]}\n\n  e\n",
    "code": "007",
    "flag": "true",
    "seats": 2,
    "price": -1.5,
    "window": False,
    "stops": [{"at": "x, y", "late": True}, {}],
}
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
PROPERTIES = {key: {"type": KINDS[type(v)], "description": "."} for key, v in ARGUMENTS.items()}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {"type": "object", "properties": properties, "required": []},
        },
    }
    for name, properties in (("book", PROPERTIES), ("now", {}))
]
USER = {"role": "user", "content": "Question?"}
SYSTEM = {"role": "system", "content": "Be brief."}


@cache
def dialect_of(name):
    return Dialect({"default": ChatTemplate(chat_template(name), TOKENS)}, "auto", "auto")


def ours(name, messages, **fields):
    return dialect_of(name).render(convert({"messages": messages, **fields}, Chat))


def theirs(name, messages, tools=None, opens=True):
    """What transformers renders, or None if the template refuses."""
    try:
        source = chat_template(name)
        options = {"tools": tools, "chat_template": source, "add_generation_prompt": opens}
        return render_jinja_template([messages], **options, **TOKENS)[0][0]
    except Exception:
        return None


def calling(calls, content="", as_text=False, ids=("abcdefgh0", "abcdefgh1")):
    functions = [{"name": n, "arguments": json.dumps(a) if as_text else a} for n, a in calls]
    made = [{"type": "function", "id": ids[i], "function": f} for i, f in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(text, call_id="abcdefgh0"):
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def written_reply(name, calls):
    """The calls as the template writes them after its prompt, if it does."""
    prompt = (theirs(name, [USER], TOOLS) or "").rpartition("Question?")[2]
    for content, as_text in (("", False), (None, False), ("", True), (None, True)):
        whole = theirs(name, [USER, calling(calls, content, as_text)], TOOLS, opens=False) or ""
        reply = whole.rpartition("Question?")[2]
        if "book" in reply:
            while not reply.startswith(prompt):  # a past turn may lack the prompt's thought
                prompt = prompt[: max(prompt.rfind("<"), 0)]
            return reply.removeprefix(prompt)
    return None


@pytest.mark.parametrize(("name", "form"), PICKS.items())
def test_f40_auto_picks_the_form(name, form):
    assert dialect_of(name).form.name == form


@pytest.mark.parametrize("name", [*EVERY, "hy_v4", "llama4", "mimo", "minimax_m2", "minimax_m3"])
def test_f40_calls_are_read_back_or_refused_at_start_up(name, caplog):
    dialect = dialect_of.__wrapped__(name)
    chat = convert({"messages": [USER], "tools": TOOLS}, Chat)
    if name.removesuffix("_training") in UNREADABLE:
        assert "no known form reads" in caplog.text
        with pytest.raises(RequestError, match="tools: cannot be used"):
            dialect.callable_functions(chat)
        return
    if name == "minimax_m3":  # it writes an empty object as it writes an empty string
        typed = PROPERTIES | {"stops": {"type": "array", "items": {"type": "object"}}}
        chat.tools[0].function.parameters = {"properties": typed}
    expected = dialect.reply_format(chat, "", dialect.callable_functions(chat))
    calls = [("book", ARGUMENTS), ("now", {})]
    if not (reply := written_reply(name, calls)) or "now" not in reply:
        calls = calls[:1]
        reply = written_reply(name, calls)
    if reply is None:  # the template writes no calls, so the prompt must teach a form
        reply = dialect.render(chat).rpartition("reply in this form:\n")[2]
        if name.startswith("smollm3"):  # its own prompt does, with placeholders
            reply = reply.rpartition("XML tags:\n")[2].replace("<function-name>", '"function_name"')
            reply = reply.replace("<args-json-object>", '{"parameter": "value"}')
        calls = [("function_name", {"parameter": "value"})]
        chat.tools[0].function.name = "function_name"
        expected = dialect.reply_format(chat, "", dialect.callable_functions(chat))
    _, _, read = read_at_every_split(expected, reply)
    assert [(called, json.loads(text)) for called, text in read] == calls
    # As text too, since Python takes 0 for False.
    assert json.dumps(json.loads(read[0][1]), sort_keys=True) == json.dumps(
        calls[0][1], sort_keys=True
    )


@pytest.mark.parametrize("name", EVERY)
def test_prompts_equal_those_of_transformers(name):
    """Wherever transformers' prompt holds every part of the conversation."""
    answer, again = {"role": "assistant", "content": "Answer."}, USER | {"content": "More?"}
    loop = [USER, calling([("book", {"note": "Noted"})]), result("Booked.")]
    cases = [
        ([USER], None, ["Question?"]),
        ([SYSTEM, USER, answer, again], None, ["Be brief.", "Answer.", "More?"]),
        ([SYSTEM, USER], TOOLS, ["Be brief.", "Does it."]),
        (loop, TOOLS, ["Does it.", "Noted", "Booked."]),
    ]
    for messages, tools, parts in cases:
        expected = theirs(name, messages, tools)
        if expected and all(part in expected for part in parts):
            assert ours(name, messages, tools=tools or []) == expected


@pytest.mark.parametrize("name", EVERY)
def test_f41_every_part_of_an_ordinary_history_is_in_the_prompt(name):
    ids = ("call_0123456789abcdef", "call_fedcba9876543210")
    both = calling([("book", {"note": "Noted"}), ("now", {})], None, True, ids)
    cut = calling([("book", {})], None, True, ("call_2",))
    cut["tool_calls"][0]["function"]["arguments"] = '{"note": "Unfinis'
    messages = [SYSTEM, USER, both, result("Booked.", ids[0]), result("Noon.", ids[1])]
    messages += [cut, result("Failed.", "call_2"), {"role": "assistant", "content": "Sorry."}]
    messages += [{"role": "system", "content": "Reminder."}, USER | {"content": "More?"}]
    bare = {"type": "function", "function": {"name": "bare_tool"}}
    prompt = ours(name, messages, tools=[*TOOLS, bare])
    parts = ["Be brief.", "Question?", "Noted", "Booked.", "Noon.", "Unfinis", "Failed.", "Sorry."]
    parts += ["Reminder.", "More?", *["bare_tool"] * bool(dialect_of(name).form)]
    assert [part for part in parts if part not in prompt] == []


def test_f41_ids_and_null_content_are_given_as_the_template_needs_them():
    source = (
        "{% for m in messages %}{% if m.content is none and not m.tool_calls %}!{% endif %}"
        "{{ m.content[:99] + '' }}{% for c in m.tool_calls or [] %}"
        "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        '[TOOL_CALLS][{"name": "{{ c.function.name }}", "arguments": '
        '{{ c.function.arguments | tojson }}, "id": "{{ c.id }}"}]'
        "{% endfor %}{{ m.tool_call_id }}{% endfor %}"
    )
    dialect = Dialect({"default": ChatTemplate(source, {})}, "auto", "auto")
    messages = [USER, calling([("now", {})], None, ids=["call_1"]), result("Noon.", "call_1")]
    prompt = dialect.render(convert({"messages": messages}, Chat))
    short = prompt[-9:]
    assert dialect.form.name == "mistral" and short.isalnum()
    assert prompt.endswith(f'"id": "{short}"}}]Noon.{short}')


def test_kimis_past_calls_get_ids_that_hold_their_names():
    source = (
        "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>"
        "{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
        "{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
        "<|tool_calls_section_end|>{% endif %}{{ m.tool_call_id }}{% endfor %}"
    )
    dialect = Dialect({"default": ChatTemplate(source, {})}, "auto", "auto")
    messages = [USER, calling([("book", {}), ("now", {})]), result("Noon.", "abcdefgh1")]
    prompt = dialect.render(convert({"messages": messages}, Chat))
    assert dialect.form.name == "kimi_k2"
    assert "begin|>functions.book:0<" in prompt and prompt.endswith("Noon.functions.now:1")


@pytest.mark.parametrize(
    ("declared", "form", "reasoning"),
    [
        ("qwen3_template", "hermes", "think"),
        ("qwen3_5_template", "qwen3_xml", "think"),
        ("glm4moe_template", "glm45", "think"),
        ("gptoss_template", "harmony", "harmony"),
        ("gemma4_template", "gemma4", "gemma4"),
        ("deepseekv3_template", "deepseek_v3", "think"),
    ],
)
def test_a_response_template_names_the_form_that_the_chat_template_does_not(
    declared, form, reasoning
):
    # Importing trl would need its dependencies, so its constants are read from the source.
    constants = {"_SUPPORTS_PARSE_RESPONSE_TOOLS": True}
    for node in ast.parse((TRL / "chat_template_utils.py").read_text()).body:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict | ast.IfExp):
            with suppress(NameError):  # it refers to the package's code
                exec(ast.unparse(node), constants)
    templates = {"default": ChatTemplate("{{ messages[0].content }}", {})}
    dialect = Dialect(templates, "auto", "auto", None, constants[declared])
    assert (dialect.form.name, dialect.reasoning.name) == (form, reasoning)
    unknown = {"fields": {"tool_calls": {"open": "<call!>", "content": "json"}}}
    assert Dialect(templates, "auto", "auto", None, unknown).form is None


@pytest.mark.parametrize(
    "name", ["qwen3", "glm4moe", "gptoss", "gemma4_v5", "muse_glimmer", "mistral_medium_3_5"]
)
def test_a_thought_is_told_from_the_answer(name):
    answer = {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "thinking": "Hm."}
    prompt, whole = theirs(name, [USER]), theirs(name, [USER, answer], opens=False)
    reply = whole[len(prompt) : whole.rindex("So.") + 3]
    expected = dialect_of(name).reply_format(convert({"messages": [USER]}, Chat), prompt, [])
    assert read_at_every_split(expected, reply) == ("Hm.", "So.", [])


@pytest.mark.parametrize(
    ("name", "begun", "reply", "parts"),
    [
        ("qwen3", "<think>\nFirst,", " so.</think>\n\nYes", (" so.", "Yes")),
        ("qwen3", "<think>\nDone.</think>\n\nIt is", " so.", ("", " so.")),
        ("qwen3", "A <think> tag", " is text.", ("", " is text.")),
        ("gptoss", "It is", " so.", ("", " so.")),
    ],
)
def test_f43_a_continued_message_goes_on_where_it_ends(name, begun, reply, parts):
    messages = [USER, {"role": "assistant", "content": begun}]
    chat = convert({"messages": messages, "continue_final_message": True}, Chat)
    expected = dialect_of(name).reply_format(chat, dialect_of(name).render(chat), [])
    assert read_at_every_split(expected, reply) == (*parts, [])


def test_reasoning_effort_is_ignored_by_a_model_without_thinking():
    assert dialect_of("phi3").effort_variables("high") == {}
    assert dialect_of("qwen3").effort_variables("none") == {"enable_thinking": False}
    assert dialect_of("gptoss").effort_variables("low") == {"reasoning_effort": "low"}
