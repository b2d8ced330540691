"""Reading a reply as a client would assemble it, and holding one to a grammar."""

import re

from framework.engine.grammar import _compile
from framework.engine.matcher import Matcher
from framework.frontend.chat.reply import ReplyParser
from tests.frontend.scripted import EOS_ID


def read(expected, pieces):
    """The reasoning, the content, and each call's name and arguments."""
    parser = ReplyParser(expected)
    reasoning, content, calls = "", "", []
    for index, piece in enumerate(pieces):
        thought, text, deltas = parser.feed(piece, final=index == len(pieces) - 1)
        reasoning, content = reasoning + thought, content + text
        for delta in deltas:
            if delta.name:
                assert delta.index == len(calls) and re.fullmatch("[A-Za-z0-9]{9}", delta.id)
                calls.append((delta.name, ""))
            calls[delta.index] = (calls[delta.index][0], calls[delta.index][1] + delta.arguments)
    return reasoning, content, calls


def read_at_every_split(expected, text):
    whole = read(expected, [text])
    for pieces in [[*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert read(expected, pieces) == whole, pieces
    return whole


def matcher_for(engine, vocabulary):
    """For the grammar of the engine's last request."""
    return Matcher(_compile(engine.last.grammar, vocabulary), vocabulary, (EOS_ID,))


def accepts(engine, vocabulary, text):
    matcher = matcher_for(engine, vocabulary)
    for token in engine.tokenizer.encode(text, False):
        if matcher.complete or not matcher.mask[token >> 3] >> (token & 7) & 1:
            return False
        matcher.advance(token)
    return matcher.complete or bool(matcher.mask[0] >> EOS_ID & 1)
