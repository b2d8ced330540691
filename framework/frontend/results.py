"""What the Python API returns."""

from dataclasses import dataclass

from framework.frontend.choice import Delta, FinishReason
from framework.protocol import TokenLogprobs


@dataclass(frozen=True, kw_only=True, slots=True)
class Logprob:
    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, likeliest first


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, kw_only=True, slots=True)
class Generation:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    cached_tokens: int
    weight_version: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[Logprob] | None
    prompt_logprobs: list[Logprob | None] | None  # nothing predicts the first token


def generation(delta: Delta, with_logprobs: bool, with_prompt_logprobs: bool) -> Generation:
    assert delta.finish
    choice = delta.choice
    scored = list(map(_logprob, choice.prompt[1:], choice.prompt_logprobs))
    return Generation(
        text=delta.text,
        token_ids=delta.tokens,
        finish_reason=delta.finish,
        prompt_token_ids=list(choice.prompt),
        cached_tokens=choice.cached_tokens,
        weight_version=choice.weight_version,
        reasoning=delta.reasoning,
        tool_calls=[
            ToolCall(id=call.id or "", name=call.name or "", arguments=call.arguments)
            for call in delta.calls
        ],
        logprobs=list(map(_logprob, delta.tokens, delta.logprobs)) if with_logprobs else None,
        prompt_logprobs=[None, *scored] if with_prompt_logprobs else None,
    )


def _logprob(token: int, scores: TokenLogprobs) -> Logprob:
    top = dict(zip(scores.top_ids, scores.top_logprobs, strict=True))
    return Logprob(token_id=token, logprob=scores.logprob, top=top)
