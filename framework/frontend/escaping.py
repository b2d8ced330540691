"""Keeps a control token as plain text when a user or a tool has spelt it."""

import re

from msgspec import structs

from framework.frontend.chat.messages import Chat, Message
from framework.frontend.tokenizer import Tokenizer

BREAK = "\ufdd0"  # a noncharacter, which no text needs


class Escaper:
    """A break inside a token's spelling hides the token. `tokenizer` then drops the break."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spellings = tokenizer.control_tokens
        self.tokenizer = tokenizer.dropping(BREAK)
        starts = (
            f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in spellings if text[1:]
        )
        self._starts = re.compile("|".join(starts) or "(?!)")

    def escaped(self, chat: Chat) -> Chat:
        return structs.replace(chat, messages=list(map(self._message, chat.messages)))

    def _message(self, message: Message) -> Message:
        content = message.content
        if message.role not in ("user", "tool") or content is None:
            return message
        if isinstance(content, str):
            content = self.text(content)
        else:
            content = [structs.replace(p, text=p.text and self.text(p.text)) for p in content]
        name = message.name and self.text(message.name)
        return structs.replace(message, content=content, name=name)

    def text(self, text: str) -> str:
        return self._starts.sub(rf"\g<0>{BREAK}", text)
