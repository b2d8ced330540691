"""A chat reply's thought and content, as its request wants them shown."""

from framework.frontend.chat.messages import Chat
from framework.frontend.choice import Delta
from framework.frontend.options import ChatExtras


class ReplyView:
    """Each choice needs its own, since it remembers the earlier deltas."""

    def __init__(self, extras: ChatExtras, chat: Chat) -> None:
        self._extras, self._in_thought, self._echo = extras, False, ""
        if extras.echo and chat.messages[-1].role == "assistant":
            self._echo = chat.messages[-1].text("messages") or ""

    def __call__(self, delta: Delta) -> tuple[str, str]:
        """The delta's reasoning and content. A thought that was cut short stays open."""
        reasoning, text = delta.reasoning, delta.text
        if not self._extras.include_reasoning:
            reasoning = ""
        elif not self._extras.separate_reasoning:
            opening = "<think>\n" if reasoning and not self._in_thought else ""
            self._in_thought |= bool(reasoning)
            if self._in_thought and (text or delta.calls or delta.finish in ("stop", "tool_calls")):
                text, self._in_thought = f"\n</think>\n\n{text}", False
            reasoning, text = "", opening + reasoning + text
        echo, self._echo = self._echo, ""
        return reasoning, echo + text
