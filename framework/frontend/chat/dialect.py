"""One model's way of chatting: its template, its form of tool calls, and whether it thinks."""

import json
import re
from typing import Any

import msgspec

from framework.errors import ConfigError
from framework.frontend.chat.messages import Chat, Function, Message, Tool
from framework.frontend.chat.reply import END_THINK, THINK, ReplyFormat, Thinking
from framework.frontend.chat.template import ChatTemplate
from framework.frontend.chat.tool_forms import TOOL_FORMS, ToolForm, detect_tool_form
from framework.frontend.errors import RequestError, shown

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_CUT = "\ue000continue\ue000"  # marks where a continued message ends in the prompt


def check_parser_names(tool_parser: str, reasoning_parser: str) -> None:
    for key, value, options in (
        ("tool_parser", tool_parser, sorted(TOOL_FORMS)),
        ("reasoning_parser", reasoning_parser, ["think"]),
    ):
        if value not in ("auto", "none", *options):
            raise ConfigError(f"model.{key}={value}: use auto, none, {', '.join(options)}")


class Dialect:
    def __init__(
        self, templates: dict[str, ChatTemplate], tool_parser: str, reasoning_parser: str
    ) -> None:
        self._plain = templates["default"]
        self._with_tools = templates.get("tool_use", self._plain)
        self.form: ToolForm | None = TOOL_FORMS.get(tool_parser)
        if tool_parser == "auto":
            self.form = detect_tool_form(self._with_tools.source)
        detected = THINK in self._plain.source or END_THINK in self._plain.source
        self._thinks = detected if reasoning_parser == "auto" else reasoning_parser == "think"

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """OpenAI's `reasoning_effort`, as the variables that this template has for it."""
        if "reasoning_effort" in self._plain.variables:
            return {"reasoning_effort": effort}
        if switches := self._plain.variables & {"enable_thinking", "thinking"}:
            return dict.fromkeys(switches, effort != "none")
        raise RequestError("reasoning_effort", "this model's chat template has no such setting")

    def callable_functions(self, chat: Chat) -> list[Function]:
        """The functions that the reply may call."""
        functions = {tool.function.name: tool.function for tool in chat.tools}
        for name in functions:
            if not _TOOL_NAME.fullmatch(name):
                problem = f"{shown(name)} is no name: use 1 to 128 letters, digits or _-.:/"
                raise RequestError("tools", problem)
        if len(functions) < len(chat.tools):
            raise RequestError("tools", "two tools have the same name")
        if isinstance(chat.tool_choice, Tool):
            name = chat.tool_choice.function.name
            if name not in functions:
                raise RequestError("tool_choice", f"{shown(name)} is not among the tools")
            functions = {name: functions[name]}
        if chat.tool_choice == "required" and not functions:
            raise RequestError("tool_choice", "a call is required, but there are no tools")
        if chat.tool_choice == "none":
            return []
        if functions and self.form is None:
            raise RequestError("tools", "are off, as the server has model.tool_parser=none")
        return list(functions.values())

    def reply_format(self, chat: Chat, prompt: str, functions: list[Function]) -> ReplyFormat:
        thinking: Thinking = "maybe" if self._thinks else "no"
        if self._thinks and prompt.rstrip().endswith(THINK):
            thinking = "begun"
        elif prompt.rstrip().endswith(END_THINK):
            thinking = "no"
        return ReplyFormat(
            thinking,
            self.form if functions else None,
            frozenset(function.name for function in functions),
            chat.parallel_tool_calls and not isinstance(chat.tool_choice, Tool),
        )

    def render(self, chat: Chat) -> str:
        if not chat.messages:
            raise RequestError("messages", "must not be empty")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise RequestError("continue_final_message", "needs add_generation_prompt=false")
        for name in _OWN_VARIABLES:
            if name in chat.chat_template_kwargs:
                raise RequestError("chat_template_kwargs", f"cannot set {name}")
        try:
            try:
                prompt = self._render(chat, arguments_as_text=False)
            except TypeError:  # DeepSeek's templates join the arguments to a string
                prompt = self._render(chat, arguments_as_text=True)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            problem = f"the chat template refused them: {shown(str(error))}"
            raise RequestError("messages", problem) from None
        if chat.continue_final_message and _CUT not in prompt:
            raise RequestError("continue_final_message", "the chat template drops that message")
        return prompt.rpartition(_CUT)[0] if chat.continue_final_message else prompt

    def _render(self, chat: Chat, arguments_as_text: bool) -> str:
        template = self._with_tools if chat.tools else self._plain
        messages = [
            self._message(message, f"messages[{index}]", template, arguments_as_text)
            for index, message in enumerate(chat.messages)
        ]
        if chat.continue_final_message:
            messages[-1]["content"] = (messages[-1]["content"] or "") + _CUT
        tools = msgspec.to_builtins(chat.tools) or None
        unlisted = "tools" not in template.variables and chat.tool_choice != "none"
        if tools and self.form and unlisted:
            _describe_tools(messages, tools, self.form)
        opens_reply = chat.add_generation_prompt is not False and not chat.continue_final_message
        own = {"messages": messages, "tools": tools, "add_generation_prompt": opens_reply}
        return template.render({"documents": None} | chat.chat_template_kwargs | own)

    def _message(
        self, message: Message, field: str, template: ChatTemplate, arguments_as_text: bool
    ) -> dict[str, Any]:
        content = message.text(field)
        as_system = message.role == "developer" and not template.knows_developer
        entry: dict[str, Any] = {"role": "system" if as_system else message.role}
        calls = []
        for past in message.tool_calls or ():
            arguments = _arguments(past.function.arguments, field, arguments_as_text)
            function = {"name": past.function.name, "arguments": arguments}
            calls.append({"type": "function", "id": past.id, "function": function})
        if calls and template.reads_tool_calls:
            entry["tool_calls"] = calls
        elif message.tool_calls and self.form:
            functions = [past.function for past in message.tool_calls]
            written = [(f.name, _arguments(f.arguments, field, as_text=True)) for f in functions]
            content = (content or "") + self.form.write(written)
        keep_null = "tool_calls" in entry and template.expects_null_content
        entry["content"] = content or (None if keep_null else "")
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "reasoning_content": message.reasoning_content or message.reasoning,
        }
        return entry | {key: value for key, value in optional.items() if value is not None}


def _arguments(given: str | dict[str, Any] | None, field: str, as_text: bool) -> Any:
    """Clients send a past call's arguments as JSON text; most templates expect the object."""
    if not isinstance(given, str) or not given.strip():
        given = given if isinstance(given, dict) else {}
        return json.dumps(given, ensure_ascii=False) if as_text else given
    try:
        return given if as_text else msgspec.json.decode(given)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"{field}.tool_calls", f"arguments are not JSON: {error}") from None


def _describe_tools(messages: list[dict[str, Any]], tools: list[Any], form: ToolForm) -> None:
    """Put the tools in the system message, for a template that would leave them out."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([("function_name", '{"parameter": "value"}')])
    text = f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}"
    if messages[0]["role"] == "system":
        messages[0]["content"] += f"\n\n{text}"
    else:
        messages.insert(0, {"role": "system", "content": text})
