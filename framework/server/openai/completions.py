"""/v1/completions"""

from itertools import accumulate
from typing import Any

from framework.frontend.call import Call
from framework.frontend.choice import Choice, Delta
from framework.frontend.errors import RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.request import Job
from framework.protocol import TokenLogprobs
from framework.server.openai.common import (
    GenerationBody,
    OpenAIGeneration,
    read_prompts,
    usage,
)
from framework.server.wire import finite, read_body

KIND = "text_completion"
DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionBody(GenerationBody, kw_only=True):
    prompt: Any
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None
    suffix: str = ""
    add_special_tokens: bool = True


class Completions(OpenAIGeneration):
    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        super().__init__(frontend, body, request_id)
        asked = read_body(body, CompletionBody)
        self.read_common(asked, "cmpl")
        if asked.best_of not in (None, asked.n):
            raise RequestError("best_of", "is supported only when it equals n")
        if asked.suffix:
            raise RequestError("suffix", "is not supported")
        logprobs = self.wanted_logprobs(asked, asked.logprobs, asked.echo)
        self.jobs = [
            Job(
                prompt=prompt,
                params=asked,
                default_max_tokens=DEFAULT_MAX_TOKENS,
                add_special_tokens=asked.add_special_tokens,
                logprobs=logprobs,
            )
            for prompt in read_prompts(asked.prompt, "prompt", frontend)
        ]
        self._asked = asked
        self._offsets: dict[int, int] = {}  # by choice: where its next token's text starts

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        choices = [self._choice(delta) for delta in deltas]
        return self.envelope(KIND, choices) | {"usage": usage(call)}

    def event(self, call: Call, delta: Delta) -> Any:
        if delta.text or delta.first or delta.finish or delta.logprobs or self.show_ids:
            return self.chunk(KIND, call, self._choice(delta))
        return None

    def last_event(self, call: Call) -> Any:
        return self.usage_chunk(KIND, call)

    def _choice(self, delta: Delta) -> dict[str, Any]:
        echo = self._asked.echo and delta.first
        choice = {
            "index": delta.choice.index,
            "text": self._prompt_text(delta.choice) + delta.text if echo else delta.text,
            "logprobs": None if self._asked.logprobs is None else self._logprobs(delta, echo),
            "finish_reason": delta.finish,
            **self.prompt_logprobs(delta.choice),
        }
        if self.show_ids:
            choice["token_ids"] = delta.tokens
            if delta.first and self.show_prompt_ids:
                choice["prompt_token_ids"] = delta.choice.prompt
        return choice

    def _prompt_text(self, choice: Choice) -> str:
        prompt, tokenizer = choice.admitted.job.prompt, self.model.tokenizer
        if isinstance(prompt, str) and self._asked.truncate_prompt_tokens is None:
            return prompt
        return tokenizer.decode(choice.prompt, self._asked.skip_special_tokens) if tokenizer else ""

    def _logprobs(self, delta: Delta, echo: bool) -> dict[str, Any]:
        choice, tokens = delta.choice, delta.tokens
        scores: list[TokenLogprobs | None] = list(delta.logprobs)
        sizes = [
            0 if self._hides(token) else _characters_begun(self.model.token_bytes(token))
            for token in tokens
        ]
        if echo:
            sizes = self._prompt_sizes(choice) + sizes
            unscored = [None] * (len(choice.prompt) - len(choice.prompt_logprobs))
            tokens, scores = choice.prompt + tokens, [*unscored, *choice.prompt_logprobs, *scores]
        offsets = list(accumulate(sizes, initial=self._offsets.get(choice.index, 0)))
        self._offsets[choice.index] = offsets.pop()
        pairs = zip(tokens, scores, strict=True)
        return {
            "tokens": [self.model.token_text(token) for token in tokens],
            "token_logprobs": [score and finite(score.logprob) for score in scores],
            "top_logprobs": [score and self._top(token, score) for token, score in pairs],
            "text_offset": offsets,
        }

    def _hides(self, token: int) -> bool:
        tokenizer = self.model.tokenizer
        return bool(tokenizer and self._asked.skip_special_tokens and tokenizer.is_special(token))

    def _prompt_sizes(self, choice: Choice) -> list[int]:
        """Each token's characters in the echo, which lacks an added BOS and a first space."""
        if (tokenizer := self.model.tokenizer) is None:
            return [_characters_begun(self.model.token_bytes(token)) for token in choice.prompt]
        text, at, sizes = self._prompt_text(choice).encode(), 0, []
        for token in choice.prompt:
            data = tokenizer.token_bytes(token)
            if not text.startswith(data, at):
                data = b"" if tokenizer.is_special(token) else data.removeprefix(b" ")
            sizes.append(_characters_begun(text[at : at + len(data)]))
            at += len(data)
        sizes[-1] += _characters_begun(text[at:])  # what a normaliser took out
        return sizes

    def _top(self, token: int, score: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with one spelling, the likelier stays."""
        top: dict[str, float] = {}
        ranked = list(zip(score.top_ids, score.top_logprobs, strict=True))[: self._asked.logprobs]
        for each, logprob in (*ranked, (token, score.logprob)):
            top.setdefault(self.model.token_text(each), finite(logprob))
        return top


def _characters_begun(data: bytes) -> int:
    return len(data) if data.isascii() else sum(byte & 0xC0 != 0x80 for byte in data)
