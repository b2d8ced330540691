"""Function and custom tools, and the choice among them, as a chat's tools."""

from typing import Any, Literal

from msgspec import Struct

from framework.frontend.chat.messages import Chat, Function, Tool
from framework.frontend.errors import RequestError, shown
from framework.frontend.json_input import convert
from framework.server.history import type_of

CUSTOM_INPUT = "input"  # to the model, a custom tool is a function with this one string argument

_KINDS = ("function", "custom")  # every other kind runs on OpenAI's machines, or needs its models


class FunctionTool(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class AnyText(Struct, tag="text"):
    pass


class InputGrammar(Struct, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Struct, tag="custom"):
    name: str
    description: str | None = None
    format: AnyText | InputGrammar | None = None


class _Named(Struct):
    name: str


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


def read_tool(given: Any, place: str) -> FunctionTool | CustomTool:
    if type_of(given, place, _KINDS) == "function":
        return convert(given, FunctionTool, place)
    tool = convert(given, CustomTool, place)
    if isinstance(tool.format, InputGrammar) and tool.format.syntax == "lark":
        problem = "lark cannot be enforced inside a call's argument; use regex or plain text"
        raise RequestError(f"{place}.format.syntax", problem)
    return tool


def set_tools(
    chat: Chat,
    tools: list[FunctionTool | CustomTool],
    choice: Literal["auto", "none", "required"] | dict[str, Any],
) -> None:
    chat.tools = [Tool(type="function", function=_function(tool)) for tool in tools]
    if isinstance(choice, str):
        chat.tool_choice = choice
    elif type_of(choice, "tool_choice", (*_KINDS, "allowed_tools")) in _KINDS:
        name = convert(choice, _Named, "tool_choice").name
        chat.tool_choice = Tool(type="function", function=Function(name=name))
    else:
        allowed = convert(choice, _Allowed, "tool_choice")
        names = {each.name for each in convert(allowed.tools, list[_Named], "tool_choice.tools")}
        if unknown := names - {tool.name for tool in tools}:
            raise RequestError("tool_choice", f"{shown(min(unknown))} is not among the tools")
        chat.tools = [tool for tool in chat.tools if tool.function.name in names]
        chat.tool_choice = allowed.mode


def _function(tool: FunctionTool | CustomTool) -> Function:
    if isinstance(tool, FunctionTool):
        schema, strict = tool.parameters, tool.strict
    else:
        text = {"type": "string"}
        if isinstance(tool.format, InputGrammar):
            text["pattern"] = f"^(?:{tool.format.definition})$"
        only = {"required": [CUSTOM_INPUT], "additionalProperties": False}
        schema, strict = {"type": "object", "properties": {CUSTOM_INPUT: text}} | only, True
    return Function(name=tool.name, description=tool.description, parameters=schema, strict=strict)
