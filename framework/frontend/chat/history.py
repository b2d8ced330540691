"""A conversation as one template can take it, with nothing left out."""

import hashlib
import json
import re
from collections import defaultdict, deque
from typing import Any

import msgspec

from framework.config.forms import ToolForm
from framework.frontend.chat.habits import Entry, Habits
from framework.frontend.chat.messages import Message
from framework.frontend.chat.template import ChatTemplate
from framework.frontend.chat.tool_forms import fill, write_calls

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class TemplateHistory:
    """Past calls that the template cannot write are written in `form`, or else in `fallback`."""

    def __init__(
        self, template: ChatTemplate, habits: Habits, form: ToolForm | None, fallback: ToolForm
    ) -> None:
        self._template, self._habits = template, habits
        self._form = form or fallback

    def entries(self, messages: list[Message], arguments_as_text: bool) -> list[Entry]:
        entries = [
            self._entry(message, f"messages[{index}]", arguments_as_text)
            for index, message in enumerate(messages)
        ]
        self._rename_calls(entries)
        return entries

    def describe_tools(self, entries: list[Entry], tools: list[Entry]) -> None:
        """Put the tools in the system message, for a template that would leave them out."""
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = write_calls(self._form, [("function_name", {"parameter": "value"})])
        text = f"You can call these functions:\n{listed}\n\n"
        text += f"To call one, reply in this form:\n{example}"
        if entries[0]["role"] == "system":
            entries[0]["content"] += f"\n\n{text}"
        else:
            entries.insert(0, {"role": "system", "content": text})

    def with_known_roles(self, entries: list[Entry]) -> list[Entry]:
        """A message whose role the template lacks becomes part of a user's turn."""
        habits = self._habits
        known: list[Entry] = []
        joins = False
        for entry in entries:
            has_system = habits.has_later_system if known else habits.has_system
            has_role = {"system": has_system, "tool": habits.has_tool_role}
            moved = not has_role.get(entry["role"], True)
            if moved and known and known[-1]["role"] == entry["role"] == "system":
                known[-1]["content"] += f"\n\n{entry['content']}"
                continue
            if moved:
                text, is_result = entry["content"], entry["role"] == "tool"
                text = f"<tool_response>\n{text}\n</tool_response>" if is_result else text
                entry = {"role": "user", "content": text}
            if (moved or joins) and known and known[-1]["role"] == entry["role"] == "user":
                known[-1]["content"] += f"\n\n{entry['content']}"
            else:
                known.append(entry)
            joins = moved
        return known

    def _entry(self, message: Message, field: str, arguments_as_text: bool) -> Entry:
        habits, content = self._habits, message.text(field)
        as_system = message.role == "developer" and not self._template.knows_developer
        entry: Entry = {"role": "system" if as_system else message.role}
        past = message.tool_calls or []
        if past and habits.writes_calls and not (content and habits.needs_null_content):
            entry["tool_calls"] = []
            for call in past:
                arguments = _arguments(call.function.arguments, arguments_as_text)
                function = {"name": call.function.name, "arguments": arguments}
                entry["tool_calls"].append(
                    {"type": "function", "id": call.id, "function": function}
                )
        elif past:
            calls = [(c.function.name, _arguments(c.function.arguments, False)) for c in past]
            content = (content or "") + write_calls(self._form, calls)
        expects_null = self._template.expects_null_content and habits.takes_null_content
        keep_null = "tool_calls" in entry and (habits.needs_null_content or expects_null)
        entry["content"] = content or (None if keep_null else "")
        thought = message.reasoning_content or message.reasoning
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "reasoning_content": thought,
            habits.reasoning_key: thought,
        }
        return entry | {key: value for key, value in optional.items() if value is not None}

    def _rename_calls(self, entries: list[Entry]) -> None:
        """Give calls and their results the ids that the template needs, the same at each turn."""
        if not (self._form.call_id or self._habits.needs_short_ids):
            return
        renamed: dict[str | None, str] = {}
        count = 0
        for entry in entries:
            for call in entry.get("tool_calls", ()):
                new = _short_id(call["id"] or str(count))
                if self._form.call_id:
                    new = fill(self._form.call_id, name=call["function"]["name"], index=count)
                renamed[call["id"]], call["id"] = new, new
                count += 1
            if entry["role"] == "tool":
                old = entry.get("tool_call_id")
                entry["tool_call_id"] = renamed.get(old) or _short_id(old or "")


def simplified(entries: list[Entry]) -> list[Entry]:
    """For a template that refused: one call a turn, and no `thinking` beside text and a call."""
    waiting, simple = deque(entries), []
    while waiting:
        entry = waiting.popleft()
        calls = entry.get("tool_calls", ())
        if calls and entry["content"] and entry.get("thinking"):
            entry["content"] = f"{entry.pop('thinking')}\n\n{entry['content']}"
        if len(calls) < 2:
            simple.append(entry)
            continue
        results: dict[int, Entry] = {}
        places: defaultdict[str | None, deque[int]] = defaultdict(deque)  # by the call's id
        while waiting and waiting[0]["role"] == "tool":
            result = waiting.popleft()
            places[result.get("tool_call_id")].append(place := len(results))
            results[place] = result
        for index, call in enumerate(calls):
            turn = {"role": "assistant", "content": ""} if index else entry
            own = [results.pop(places[call["id"]].popleft())] if places[call["id"]] else []
            simple += [turn | {"tool_calls": [call]}, *own]
        simple += results.values()
    return simple


def completed(tool: Entry) -> Entry:
    """For a template that refused: a tool with the fields that OpenAI lets a client leave out."""
    function = {"description": ""} | tool["function"]
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {
            key: {"description": ""} | value if isinstance(value, dict) else value
            for key, value in properties.items()
        }
    return tool | {"function": function | {"parameters": parameters}}


def _short_id(call_id: str) -> str:
    """Mistral's templates accept only nine letters and digits."""
    fits = _SHORT_ID.fullmatch(call_id)
    return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _arguments(given: str | dict[str, Any] | None, as_text: bool) -> Any:
    """Clients send a past call's arguments as JSON text; most templates expect the object."""
    if not isinstance(given, str) or not given.strip():
        given = given if isinstance(given, dict) else {}
        return json.dumps(given, ensure_ascii=False) if as_text else given
    if as_text:
        return given
    try:
        return msgspec.json.decode(given, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):  # a call that max_tokens cut, sent back
        return {"unfinished_arguments": given}
