"""One model's way of chatting: its template, its form of tool calls, and whether it thinks."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from framework.config.compose import built_in_catalog
from framework.config.forms import ReasoningForm
from framework.config.schema import Catalog
from framework.errors import ConfigError
from framework.frontend.chat.detection import detect_reasoning, detect_tool_form
from framework.frontend.chat.habits import find_habits, in_parts
from framework.frontend.chat.history import TemplateHistory, completed, simplified
from framework.frontend.chat.messages import Chat, Function, Tool
from framework.frontend.chat.reply import THINK, ReplyFormat, Thinking
from framework.frontend.chat.template import ChatTemplate
from framework.frontend.errors import RequestError, shown

logger = logging.getLogger(__name__)

Rewrite = Callable[[dict[str, Any]], dict[str, Any]]  # of what a template is about to get

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_CUT = "\ue000continue\ue000"  # marks where a continued message ends in the prompt
_UNREADABLE = (
    "no known form reads this model's tool calls; "
    "name one with model.tool_parser, or add one in a --config-dir under tool_form/"
)


def check_parser_names(tool_parser: str, reasoning_parser: str, catalog: Catalog) -> None:
    for key, value, options in (
        ("tool_parser", tool_parser, sorted(catalog.tool_form)),
        ("reasoning_parser", reasoning_parser, sorted(catalog.reasoning_form)),
    ):
        if value not in ("auto", "none", *options):
            raise ConfigError(f"model.{key}={value}: use auto, none, {', '.join(options)}")
    for form in catalog.tool_form.values():
        if form.reasoning not in (None, *catalog.reasoning_form):
            raise ConfigError(f"tool_form/{form.name}.yaml: no reasoning_form {form.reasoning}")


class Dialect:
    """`catalog` has the forms to pick from, and `response_template` is the tokenizer config's."""

    def __init__(
        self,
        templates: dict[str, ChatTemplate],
        tool_parser: str,
        reasoning_parser: str,
        catalog: Catalog | None = None,
        response_template: Any = None,
    ) -> None:
        catalog = catalog or built_in_catalog()
        forms, reasoning_forms = catalog.tool_form, catalog.reasoning_form
        self._plain = templates["default"]
        self._with_tools = templates.get("tool_use", self._plain)
        self._habits = {each: find_habits(each) for each in {self._plain, self._with_tools}}
        self._fallback = forms["hermes"]
        self.form = forms.get(tool_parser)
        self._why_no_form = "are off, as the server has model.tool_parser=none"
        if tool_parser == "auto":
            template, habits = self._with_tools, self._habits[self._with_tools]
            self.form = detect_tool_form(
                template, habits, forms, reasoning_forms, response_template
            )
            if self.form is None:
                self._why_no_form = f"cannot be used: {_UNREADABLE}"
                logger.warning("Requests with tools will be refused: %s", _UNREADABLE)
        self.reasoning: ReasoningForm | None = reasoning_forms.get(reasoning_parser)
        if self.form and self.form.reasoning:
            if reasoning_parser not in ("auto", self.form.reasoning):
                raise ConfigError(
                    f"model.reasoning_parser={reasoning_parser}: tool calls in the form "
                    f"{self.form.name} need auto or {self.form.reasoning}"
                )
            self.reasoning = reasoning_forms[self.form.reasoning]
        elif reasoning_parser == "auto":
            self.reasoning = detect_reasoning(self._plain, reasoning_forms, response_template)

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """OpenAI's `reasoning_effort`, as the variables that this template has for it, if any."""
        switch = self.reasoning.switch if self.reasoning else None
        if switch and switch.variable in self._plain.variables:
            return {switch.variable: switch.disabled if effort == "none" else switch.enabled}
        if "reasoning_effort" in self._plain.variables:
            return {"reasoning_effort": effort}
        switches = self._plain.variables & {"enable_thinking", "thinking"}
        return dict.fromkeys(switches, effort != "none")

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
            raise RequestError("tools", self._why_no_form)
        return list(functions.values())

    def reply_format(self, chat: Chat, prompt: str, functions: list[Function]) -> ReplyFormat:
        return ReplyFormat(
            self._thinking(chat, prompt),
            self.form if functions else None,
            {function.name: function.parameters or {} for function in functions},
            chat.parallel_tool_calls and not isinstance(chat.tool_choice, Tool),
            self.reasoning or THINK,
            chat.continue_final_message,
        )

    def _thinking(self, chat: Chat, prompt: str) -> Thinking:
        if (form := self.reasoning) is None:
            return "no"
        begin, end = form.begin.strip(), form.end.strip()
        if prompt.rstrip().endswith(begin):
            return "begun"
        if chat.continue_final_message:
            final = chat.messages[-1]
            text = (final.text("messages") or "").strip()
            if final.role == "assistant" and text.startswith(begin) and end not in text:
                return "begun"
            if text or form.messages:
                # A template may open the thought itself, before the message's text.
                opened = prompt.rstrip().removesuffix(text).rstrip().endswith(begin)
                return "begun" if opened and end not in text else "no"
        return "no" if prompt.rstrip().endswith(end) and not form.messages else "maybe"

    def render(self, chat: Chat, rewrite: Rewrite = dict) -> str:
        if not chat.messages:
            raise RequestError("messages", "must not be empty")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise RequestError("continue_final_message", "needs add_generation_prompt=false")
        for name in _OWN_VARIABLES:
            if name in chat.chat_template_kwargs:
                raise RequestError("chat_template_kwargs", f"cannot set {name}")
        try:
            prompt = self._first_accepted(chat, rewrite)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            problem = f"the chat template refused them: {shown(str(error))}"
            raise RequestError("messages", problem) from None
        if chat.continue_final_message and _CUT not in prompt:
            raise RequestError("continue_final_message", "the chat template drops that message")
        return prompt.rpartition(_CUT)[0] if chat.continue_final_message else prompt

    def _first_accepted(self, chat: Chat, rewrite: Rewrite) -> str:
        """The chat as it was sent, or else in a shape that the template takes."""
        try:
            return self._render(chat, rewrite, arguments_as_text=False, repair=False)
        except RequestError:
            raise
        except Exception:
            if chat.tools or any(message.tool_calls for message in chat.messages):
                # DeepSeek's templates join the arguments to a string.
                for as_text, repair in ((True, False), (False, True), (True, True)):
                    with suppress(Exception):
                        return self._render(chat, rewrite, as_text, repair)
            raise

    def _render(self, chat: Chat, rewrite: Rewrite, arguments_as_text: bool, repair: bool) -> str:
        template = self._with_tools if chat.tools else self._plain
        habits = self._habits[template]
        history = TemplateHistory(template, habits, self.form, self._fallback)
        messages = history.entries(chat.messages, arguments_as_text)
        if chat.continue_final_message:
            messages[-1]["content"] = (messages[-1]["content"] or "") + _CUT
        tools = msgspec.to_builtins(chat.tools) or None
        if tools and self.form and not habits.lists_tools and chat.tool_choice != "none":
            history.describe_tools(messages, tools)
        if repair:
            messages, tools = simplified(messages), tools and list(map(completed, tools))
        messages = history.with_known_roles(messages)
        if habits.needs_parts:
            messages = list(map(in_parts, messages))
        opens_reply = chat.add_generation_prompt is not False and not chat.continue_final_message
        own = {"messages": messages, "tools": tools, "add_generation_prompt": opens_reply}
        return template.render(rewrite({"documents": None} | chat.chat_template_kwargs | own))
