"""One sequence's output. The only path from tokens to text, stops and tool calls."""

from collections.abc import Sequence
from typing import Generic, Literal, TypeVar

from msgspec import Struct

from framework.frontend.chat.messages import Chat
from framework.frontend.chat.reply import ReplyParser
from framework.frontend.chat.tool_parser import CallDelta
from framework.frontend.detokenizer import Detokenizer
from framework.frontend.gate import Admitted
from framework.frontend.request import as_list
from framework.frontend.stops import StopBudget, Stops
from framework.frontend.tokenizer import Tokenizer
from framework.protocol import Output, TokenLogprobs

Owner = TypeVar("Owner")  # the call that a choice belongs to

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class Delta(Struct, gc=False):
    """All that a choice has gained since it was last read. Read once, it is the whole reply."""

    choice: "Choice"
    first: bool
    tokens: list[int]
    logprobs: list[TokenLogprobs]
    text: str
    finish: FinishReason | None
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()


class Choice(Generic[Owner]):
    def __init__(
        self,
        call: Owner,
        index: int,
        admitted: Admitted,
        tokenizer: Tokenizer | None,
        stop_budget: StopBudget,
    ) -> None:
        self.call, self.index, self.admitted = call, index, admitted
        self.id = 0  # the engine's, once submitted
        self.prompt = admitted.submit.prompt
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.cached_tokens = 0
        self.weight_version = ""  # of its latest token
        self.pooled: list[float] = []
        self.experts: list[list[list[int]]] = []
        self.finish: FinishReason | None = None
        self.matched: int | str | None = None  # the token or text that stopped it
        # On the monotonic clock; 0 until it has happened.
        self.started_at = self.first_token_at = self.last_token_at = self.ended_at = 0.0
        self.unread = False
        self._detokenized = 0  # tokens turned into text
        self._text = ""  # not read yet
        self._tokens_read: int | None = None  # None before the first read

        params, reply = admitted.job.params, admitted.reply
        markers = reply.markers if reply else ()
        self._parser = ReplyParser(reply) if reply and markers else None
        self._detokenizer = self._stops = None
        if tokenizer:
            self._detokenizer = Detokenizer(tokenizer.pieces(params.skip_special_tokens, markers))
        self._hidden: dict[int, str] = {}  # special tokens that only the stop strings may see
        # Tells the stops whether a token is in a thought. `_parser` runs only at a read.
        self._watcher: ReplyParser | None = None
        self._keep_stop = params.include_stop_str_in_output
        if params.stop or admitted.stop_patterns:
            strings = as_list(params.stop or [])
            self._stops = Stops(strings, admitted.stop_patterns, self._keep_stop, stop_budget)
            if params.skip_special_tokens:
                spelt = admitted.special_in_stops.items()
                self._hidden = {token: text for token, text in spelt if text not in markers}
            if reply and reply.thinking != "no":
                self._watcher = ReplyParser(reply)
        prompt = admitted.job.prompt
        starts_message = isinstance(prompt, Chat) and not prompt.continue_final_message
        exact = params.regex or params.grammar  # the space may be part of the match
        self._strips_space = bool(
            tokenizer and tokenizer.strips_first_space and starts_message and not exact
        )

    def add(self, output: Output) -> bool:
        """Take a step's output. True if a stop was found, so that the engine must be told."""
        if self.matched is not None:  # stopped already, and waiting only for the experts
            if output.finish:
                self._keep_experts(output)
                self.finish = "stop"
            return False
        if output.cached_tokens is not None:
            self.cached_tokens = output.cached_tokens
        if output.prompt_logprobs:
            self.prompt_logprobs = output.prompt_logprobs
        if output.logprobs:
            self.logprobs += output.logprobs
        self.tokens += output.tokens
        if output.finish:
            self._end(output)
        elif self._stops and self._detokenize(len(self.tokens)):
            self.finish = None if self.admitted.submit.return_experts else "stop"
            return True
        return False

    def read(self) -> Delta:
        if not self.finish:
            self._detokenize(len(self.tokens))
        start, self._tokens_read, self.unread = self._tokens_read, len(self.tokens), False
        text, self._text = self._text, ""
        if self._strips_space and text:
            text, self._strips_space = text.removeprefix(" "), False
        first = start is None
        delta = Delta(self, first, self.tokens[start:], self.logprobs[start:], text, self.finish)
        if self._parser:
            delta.reasoning, delta.text, delta.calls = self._parser.feed(text, bool(self.finish))
            if self.finish == "stop" and self._parser.made_calls:
                delta.finish = "tool_calls"
        return delta

    def _detokenize(self, end: int) -> bool:
        """Turn the tokens before `end` into text. At a stop, drop the rest and return True.

        With no stops to look for, this waits for a reader, and takes many tokens at once.
        """
        start, self._detokenized = self._detokenized, end
        if self._detokenizer is None:
            return False
        if self._stops is None:
            self._text += self._detokenizer.add(self.tokens[start:end])
            return False
        for count in range(start + 1, end + 1):
            token = self.tokens[count - 1]
            text = self._detokenizer.add([token])
            if self._in_thought(text):
                self._text += self._stops.flush() + text
                continue
            armed = count >= self.admitted.submit.min_tokens
            safe = self._stops.add(text + self._hidden.get(token, ""), armed)
            self._text += safe if self._keep_stop and self._stops.matched else self._visible(safe)
            if self._stops.matched is not None:
                self.matched, self._detokenized = self._stops.matched, count
                del self.tokens[count:], self.logprobs[count:]
                return True
        return False

    def _in_thought(self, text: str) -> bool:
        """Stops are for the answer, so they skip a thought and the marker that ends it."""
        if self._watcher is None:
            return False
        before = self._watcher.in_thought
        self._watcher.feed(text, False)
        return before or self._watcher.in_thought

    def _visible(self, text: str) -> str:
        for spelling in self._hidden.values():
            text = text.replace(spelling, "")
        return text

    def _end(self, output: Output) -> None:
        assert output.finish not in (None, "error")
        stop_ids = self.admitted.submit.stop_token_ids if output.finish == "stop" else ()
        stop_token = self.tokens[-1] if output.tokens and self.tokens[-1] in stop_ids else None
        left_out = stop_token is not None and not self._keep_stop
        if self._detokenize(len(self.tokens) - left_out):
            self.finish = "stop"
        else:
            rest = "".join(part.flush() for part in (self._stops, self._detokenizer) if part)
            self._text += self._visible(rest)
            self.finish, self.matched = output.finish, stop_token
        self.pooled = output.pooled or []
        self._keep_experts(output)

    def _keep_experts(self, output: Output) -> None:
        """The last token was never run, and those after a stop string do not count."""
        self.experts = (output.experts or [])[: len(self.prompt) + max(len(self.tokens) - 1, 0)]
