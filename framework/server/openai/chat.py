"""/v1/chat/completions"""

from collections import defaultdict
from typing import Any

from framework.frontend.call import Call
from framework.frontend.chat.messages import Chat
from framework.frontend.chat.tool_parser import CallDelta
from framework.frontend.choice import Delta
from framework.frontend.errors import RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.json_input import convert
from framework.frontend.options import ChatExtras, take_fields
from framework.frontend.reply_view import ReplyView
from framework.frontend.request import Job
from framework.server.openai.common import GenerationBody, OpenAIGeneration, logprob_entries, usage
from framework.server.wire import read_body

CHUNK = "chat.completion.chunk"


class ChatBody(GenerationBody, kw_only=True):
    logprobs: bool = False


def split_chat(body: Any) -> tuple[Chat, dict[str, Any]]:
    """The conversation in a body, and the body's other fields."""
    fields = convert(body, dict[str, Any])
    return convert(take_fields(fields, Chat), Chat), fields


class ChatCompletions(OpenAIGeneration):
    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        super().__init__(frontend, body, request_id)
        chat, rest = split_chat(body)
        extras = convert(take_fields(rest, ChatExtras), ChatExtras)
        asked = read_body(rest, ChatBody)
        self.read_common(asked, "chatcmpl")
        names = extras.apply(asked, [chat], self.model)
        self.field_names = {**self.field_names, "logprobs": "top_logprobs", **names}
        if extras.top_logprobs and not asked.logprobs:
            raise RequestError("top_logprobs", "needs logprobs=true")
        self._top = extras.top_logprobs if asked.logprobs else None
        self._views: dict[int, ReplyView] = defaultdict(lambda: ReplyView(extras, chat))
        self.jobs = [
            Job(prompt=chat, params=asked, logprobs=self.wanted_logprobs(asked, self._top))
        ]

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        choices = []
        for delta in deltas:
            thought, text = self._shown(delta)
            only_calls = delta.calls and not text
            message: dict[str, Any] = {
                "role": "assistant",
                "content": None if only_calls else text,
                **thought,
            }
            if delta.calls:
                message["tool_calls"] = [_tool_call(each) for each in delta.calls]
            choices.append(self._choice(delta, "message", message))
        reply = self.envelope("chat.completion", choices) | {"usage": usage(call)}
        reply |= self.prompt_logprobs(call.choices[0])
        if self.show_prompt_ids:
            reply["prompt_token_ids"] = call.choices[0].prompt
        return reply

    def first_events(self, call: Call) -> list[Any]:
        """OpenAI's client needs to meet the choices in order, whichever has a token first."""
        opening = {"role": "assistant", "content": ""}
        empty = {"delta": opening, "logprobs": None, "finish_reason": None}
        chunks = [self.chunk(CHUNK, call, {"index": each.index} | empty) for each in call.choices]
        if self.show_prompt_ids:
            chunks[0]["prompt_token_ids"] = call.choices[0].prompt
        return chunks

    def event(self, call: Call, delta: Delta) -> Any:
        change, text = self._shown(delta)
        if text:
            change["content"] = text
        if delta.calls:
            change["tool_calls"] = [{"index": c.index} | _tool_call(c) for c in delta.calls]
        if not (change or delta.finish or delta.logprobs or self.show_ids):
            return None
        return self.chunk(CHUNK, call, self._choice(delta, "delta", change))

    def last_event(self, call: Call) -> Any:
        return self.usage_chunk(CHUNK, call)

    def _shown(self, delta: Delta) -> tuple[dict[str, Any], str]:
        """The thought, under SGLang's name and vLLM's, and the content."""
        reasoning, text = self._views[delta.choice.index](delta)
        thought = {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}
        return thought, text

    def _choice(self, delta: Delta, key: str, message: dict[str, Any]) -> dict[str, Any]:
        logprobs = None
        if self._top is not None:
            logprobs = {"content": logprob_entries(self.model, delta, self._top)}
        choice = {
            "index": delta.choice.index,
            key: message,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }
        if self.show_ids:
            choice["token_ids"] = delta.tokens
        return choice


def _tool_call(call: CallDelta) -> dict[str, Any]:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
