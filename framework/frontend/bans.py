"""`allowed_token_ids` and `bad_words`, as a mask and as banned runs of tokens."""

import numpy as np
from msgspec import structs

from framework.arithmetic import round_up
from framework.frontend.checks import check_token_ids
from framework.frontend.errors import RequestError
from framework.frontend.model import ServedModel
from framework.frontend.request import Params
from framework.protocol import Sampling

MOST_WORDS, LONGEST_WORD = 128, 64  # each step compares a reply's end with all of them
MOST_ALLOWED = 2**20  # more than any vocabulary


def ban_field(params: Params) -> str | None:
    if params.allowed_token_ids is not None:
        return "allowed_token_ids"
    return "bad_words" if params.bad_words else None


def with_bans(
    sampling: Sampling, params: Params, model: ServedModel, stop_ids: tuple[int, ...]
) -> Sampling:
    allowed = np.zeros(round_up(model.vocabulary, 32), bool)
    if (ids := params.allowed_token_ids) is not None:
        if len(ids) > MOST_ALLOWED:
            raise RequestError("allowed_token_ids", f"takes at most {MOST_ALLOWED} ids")
        check_token_ids("allowed_token_ids", ids, model.vocabulary)
    allowed[slice(model.vocabulary) if ids is None else ids] = True
    runs = _spellings(params.bad_words, model)
    allowed[[run[0] for run in runs if len(run) == 1]] = False
    # Some token must be left at every step, whatever came before it.
    never_banned = allowed.copy()
    never_banned[[run[-1] for run in runs]] = False
    if params.min_tokens:
        never_banned[list(stop_ids)] = False
    if not never_banned.any():
        raise RequestError(ban_field(params) or "bad_words", "leave no token to sample")
    mask = np.packbits(allowed, bitorder="little").tobytes()
    return structs.replace(sampling, allowed=mask, banned=tuple(r for r in runs if len(r) > 1))


def _spellings(words: list[str], model: ServedModel) -> list[tuple[int, ...]]:
    """Each word's tokens at the start of a text, and after a space."""
    if len(words) > MOST_WORDS or not all(w.strip() and len(w) <= LONGEST_WORD for w in words):
        problem = f"takes at most {MOST_WORDS} words, of 1 to {LONGEST_WORD} characters"
        raise RequestError("bad_words", problem)
    texts = (space + word.lstrip() for word in words for space in ("", " "))
    runs = {tuple(model.tokenizer_for("bad_words").encode(text, False)) for text in texts}
    return sorted(run for run in runs if run and max(run) < model.vocabulary)
