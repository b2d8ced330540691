"""Texts and pairs as token ids. One that is too long is refused, or cut at its end if asked."""

from collections.abc import Sequence

from framework.frontend.checks import check_truncation, context_overflow
from framework.frontend.errors import RequestError
from framework.frontend.model import ServedModel
from framework.frontend.scoring.frames import Frame
from framework.frontend.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 256  # tokenising takes about 100 bytes of memory for each character
_LONGEST_TEXT = 2**20
_SLACK = 64  # a prefix's last tokens may differ from those of the whole text


class Truncator:
    def __init__(
        self, model: ServedModel, max_len: int, truncate: bool, kept: int | None, field: str
    ) -> None:
        """`kept` is the request's truncate_prompt_tokens."""
        check_truncation(kept, max_len)
        self._model, self._field = model, field
        self._truncates = truncate or kept is not None
        self._limit = max_len if kept is None or kept == -1 else kept

    def encode(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        """Each text's ids, without special tokens. `places` has each text's field."""
        model = self._model
        tokenizer = model.tokenizer_for(self._field)
        if model.abilities.lower_case:
            texts = [text.lower() for text in texts]
        if model.escaper and model.abilities.judge:
            tokenizer, texts = model.escaper.tokenizer, list(map(model.escaper.text, texts))
        starts = [self._start(tokenizer, *each) for each in zip(texts, places, strict=True)]
        batches = (starts[at : at + _TEXTS_AT_ONCE] for at in range(0, len(starts), _TEXTS_AT_ONCE))
        return [ids for batch in batches for ids in tokenizer.encode_bare(batch)]

    def one(self, ids: list[int], frame: Frame, place: str) -> list[int]:
        return frame.before + ids[: self._room(len(ids), frame, place)] + frame.after

    def pair(
        self, first: list[int], second: list[int], frame: Frame, place: str, whole_first: bool
    ) -> tuple[list[int], int]:
        """The ids, and where their second segment starts. The longer text is cut first."""
        room = self._room(len(first) + len(second), frame, place)
        if whole_first and room <= len(first) and room < len(first) + len(second):
            raise self._too_long(place, f"{len(first) + frame.size} tokens before the document")
        if len(first) + len(second) > room:
            share = room // 2 + (room % 2 and len(first) > len(second))
            first = first[: len(first) if whole_first else max(share, room - len(second))]
            second = second[: room - len(first)]
        start = frame.before + first + frame.between
        boundary = 0 if frame.second_from is None else len(start) + frame.second_from
        return start + second + frame.after, boundary

    def _start(self, tokenizer: Tokenizer, text: str, place: str) -> str:
        """As much of a text as can matter, so that a huge one is never tokenised."""
        enough = self._limit + _SLACK
        size = 8 * enough
        while size < len(text):
            if len(tokenizer.encode(text[:size], False)) > enough:
                if not self._truncates:
                    raise self._too_long(place, f"{len(text)} characters")
                return text[:size]
            if size >= (most := max(_LONGEST_TEXT, 8 * enough)):
                problem = f"has {len(text)} characters, and at most {most} are tokenised"
                raise RequestError(place, problem)
            size = min(4 * size, most)
        return text

    def _room(self, length: int, frame: Frame, place: str) -> int:
        room = self._limit - frame.size
        if length > room and not self._truncates:
            raise self._too_long(place, f"{length + frame.size} tokens")
        if room < 1:
            problem = f"leaves no room for text beside {frame.size} special tokens"
            raise RequestError("truncate_prompt_tokens", problem)
        return room

    def _too_long(self, place: str, size: str) -> RequestError:
        advice = "" if self._truncates else "; send truncate=true to cut it"
        return context_overflow(place, size, self._limit, advice)


def places_in(field: str, count: int) -> list[str]:
    return [f"{field}[{index}]" for index in range(count)]
