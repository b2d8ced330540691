"""Following a compiled grammar token by token, with the mask for each next token."""

import copy
import time
from pathlib import Path

import msgspec
from llguidance import LLMatcher, LLTokenizer

from framework.arithmetic import cdiv
from framework.engine.mask_costs import Account, usual_mask_seconds
from framework.errors import CheckpointError
from framework.tokenizer_files import read_tokenizer


class Vocabulary:
    """llguidance's view of a tokenizer, and the model's masks made from its own."""

    def __init__(self, tokenizer_file: Path, size: int) -> None:
        try:
            spec = msgspec.json.decode(read_tokenizer(tokenizer_file.parent))
        except CheckpointError as error:
            raise ValueError(str(error)) from None
        spec["padding"] = spec["truncation"] = None
        added = spec.setdefault("added_tokens", [])
        # Stop tokens differ by request, so llguidance gets an end token that is never sampled.
        end = max([len(spec["model"]["vocab"]), *(token["id"] + 1 for token in added)])
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        added.append({"id": end, "content": "<|end of grammar|>", "special": True, **flags})
        self.tokenizer = LLTokenizer(
            msgspec.json.encode(spec).decode(), n_vocab=max(size, end + 1), eos_token=end
        )
        self._shared = min(size, end)  # the ids that both tokenizer and model have
        self.empty_mask = bytes(4 * cdiv(size, 32))
        self.usual_seconds = usual_mask_seconds(size)

    def mask(self, matcher: LLMatcher) -> bytearray:
        whole, bits = divmod(self._shared, 8)
        mask = bytearray(matcher.compute_bitmask())
        mask[whole] &= (1 << bits) - 1
        mask[whole + 1 :] = self.empty_mask[whole + 1 :]
        del mask[len(self.empty_mask) :]
        return mask


class Matcher:
    """One request's place in its grammar: the scheduler's `Constraint`."""

    def __init__(
        self,
        matcher: LLMatcher,
        vocabulary: Vocabulary,
        stop_tokens: tuple[int, ...],
        account: Account | None = None,
    ) -> None:
        self._account = account
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens
        self.mask = vocabulary.empty_mask
        self.complete = False
        self.error: str | None = None
        self.seconds = 0.0
        self._next: tuple[int, Matcher] | None = None  # a token, and the place after it
        self._look_ahead()

    def advance(self, token: int) -> None:
        if self._next and self._next[0] == token:
            vars(self).update(vars(self._next[1]))
        else:
            self._take(token, shared=False)

    def masks_along(self, tokens: list[int]) -> list[bytes]:
        place, masks = self, [self.mask]
        for token in tokens:
            if not place._goes_on_with(token):
                break
            if not (place._next and place._next[0] == token):
                # A copy takes microseconds, and llguidance cannot roll every grammar back.
                following = copy.copy(place)
                following._take(token, shared=True)
                place._next = token, following
            place = place._next[1]
            masks.append(place.mask)
        return masks

    def _goes_on_with(self, token: int) -> bool:
        if self.complete or self.error or token < 0 or token in self._stop_tokens:
            return False
        return bool(self.mask[token >> 3] >> (token & 7) & 1)

    def _take(self, token: int, shared: bool) -> None:
        """If `shared`, another place still needs llguidance's matcher as it is."""
        account, self._next = self._account, None
        if account and account.overdrawn:
            self.error = (
                f"grammar: it holds up each step, beyond {account.limit_seconds:g} s "
                "(server.limits.match_seconds); remove ambiguous rules, or ask for fewer replies"
            )
            return
        began = time.thread_time()  # not the wall clock: a busy machine is not the grammar's fault
        if shared:
            self._matcher = self._matcher.deep_copy()
        self._matcher.consume_token(token)
        self._look_ahead()
        spent = time.thread_time() - began
        self.seconds += (spent - self.seconds) / 4  # llguidance repeats some masks at no cost
        if account:
            account.costs.charge(account, spent - self._vocabulary.usual_seconds)

    def _look_ahead(self) -> None:
        # Only the next mask tells for certain that nothing can follow, so it is made at once.
        accepting = self._matcher.is_accepting()
        if accepting and self._matcher.is_stopped():
            self.complete = True
            return
        mask = self._vocabulary.mask(self._matcher)
        for token in self._stop_tokens:
            mask[token >> 3] &= ~(1 << (token & 7))
        if mask == self._vocabulary.empty_mask and accepting and not self._matcher.is_error():
            self.complete = True
        elif self._matcher.is_error():
            self.error = f"grammar: {self._matcher.get_error()}"
        elif mask == self._vocabulary.empty_mask:
            self.error = "grammar: it can continue only with a stop token, or not at all"
        else:
            for token in self._stop_tokens if accepting else ():
                mask[token >> 3] |= 1 << (token & 7)
            self.mask = bytes(mask)
