"""Checks of a single field, which the gate and the wire formats share."""

from collections.abc import Collection

from framework.frontend.errors import RequestError, shown

LONGEST_SALT = 1024
# LiteLLM and other agent frameworks look for these words to know when to shorten a history.
CONTEXT_OVERFLOW = "maximum context length"


def check_range(field: str, value: float, low: float, high: float, why: str = "") -> None:
    if not low <= value <= high:  # NaN fails too
        wanted = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise RequestError(field, f"must be {wanted}{why and f' ({why})'}, not {shown(value)}")


def check_token_ids(field: str, ids: Collection[int], vocabulary: int) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocabulary:
            raise RequestError(field, f"token id {shown(token)} is not from 0 to {vocabulary - 1}")


def check_length(field: str, text: str | None, most: int) -> None:
    if text and len(text) > most:
        raise RequestError(field, f"is longer than {most} characters")


def check_truncation(kept: int | None, max_len: int) -> None:
    if kept is not None and kept != -1:
        check_range("truncate_prompt_tokens", kept, 1, max_len, "or -1")


def context_overflow(field: str, size: str, max_len: int, advice: str = "") -> RequestError:
    problem = f"has {size}, and this model's {CONTEXT_OVERFLOW} is {max_len} tokens"
    return RequestError(field, problem + advice)
