"""From any kind of prompt to checked token ids. It may run in a worker thread."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from framework.frontend.chat import images as chat_images
from framework.frontend.chat.messages import Chat, Function
from framework.frontend.chat.reply import ReplyFormat
from framework.frontend.checks import check_token_ids, context_overflow
from framework.frontend.errors import RequestError
from framework.frontend.images.placing import place
from framework.frontend.images.sources import ImageSource, ProcessedImage
from framework.frontend.model import ServedModel
from framework.frontend.request import Embedded, Job, Prompt
from framework.frontend.tokenizer import Tokenizer
from framework.protocol import ImageSpan

_IDS_PER_CHARACTER = 16  # checking this many ids takes about as long as tokenising a character
_LONGEST_TEXT = 2**23  # tokenising takes about 100 bytes of memory for each character
_MOST_ARGUMENT_VALUES = 2**19  # past calls are JSON in text, which the body's limits do not see


@dataclass(slots=True)
class EncodedPrompt:
    ids: list[int]
    embeddings: bytes | None = None
    reply: ReplyFormat | None = None  # for a chat
    functions: tuple[Function, ...] = ()  # that the reply may call
    images: tuple[ImageSpan, ...] = ()


def encoding_work(prompt: Prompt) -> int:
    """The work of encoding a prompt, counted in characters of text."""
    if isinstance(prompt, Chat):
        return prompt.rough_size()
    if isinstance(prompt, Embedded):
        return sum(map(len, prompt.rows)) // _IDS_PER_CHARACTER
    return len(prompt) if isinstance(prompt, str) else len(prompt) // _IDS_PER_CHARACTER


def image_sources(job: Job) -> Sequence[ImageSource]:
    return chat_images.sources_in(job.prompt) if isinstance(job.prompt, Chat) else job.images


def encode_prompt(
    job: Job, model: ServedModel, max_len: int, images: Sequence[ProcessedImage] = ()
) -> EncodedPrompt:
    """`images` has an entry for each of the job's `image_sources`."""
    prompt, field, kept = job.prompt, "prompt", job.params.truncate_prompt_tokens
    if kept == -1:
        kept = max(1, max_len - (1 if job.params.max_tokens is None else job.params.max_tokens))
    limit, real = None if kept else max_len, None
    if isinstance(prompt, Chat):
        field = "messages"
        encoded, images, real = _encode_chat(prompt, model, limit, images)
    elif isinstance(prompt, Embedded):
        field, rows = "input_embeds", prompt.rows[-kept:] if kept else prompt.rows
        if images or model.abilities.is_encoder:
            raise RequestError(field, f"cannot be used with {'images' if images else 'an encoder'}")
        if model.reads_token_ids:
            raise RequestError(field, "cannot be used, since this model's layers read token ids")
        encoded = EncodedPrompt([0] * len(rows), _pack(rows, model.hidden))
    elif isinstance(prompt, str):
        ids = _encode_text(prompt, job.add_special_tokens, field, model.tokenizer_for(field), limit)
        encoded = EncodedPrompt(ids)
    else:
        encoded = EncodedPrompt(prompt)
    if images:
        encoded.ids, encoded.images = place(encoded.ids, images, model, field, real)
        if kept and len(encoded.ids) > kept:
            problem = f"cannot cut a prompt with images, which has {len(encoded.ids)} tokens"
            raise RequestError("truncate_prompt_tokens", problem)
    if kept:
        encoded.ids = encoded.ids[-kept:]
    if not encoded.ids:
        raise RequestError(field, "must not be empty")
    if len(encoded.ids) > max_len:
        raise context_overflow(field, f"{len(encoded.ids)} tokens", max_len)
    check_token_ids(field, encoded.ids, model.vocabulary)
    return encoded


def _encode_chat(
    chat: Chat, model: ServedModel, max_len: int | None, images: Sequence[ProcessedImage]
) -> tuple[EncodedPrompt, Sequence[ProcessedImage], list[bool] | None]:
    """The prompt, the images in the template's order, and which placeholders stand for one."""
    dialect, escaper = model.chat_dialect(), model.escaper
    _check_past_calls(chat)
    functions = dialect.callable_functions(chat)
    chat = chat_images.with_marks(chat) if images else chat
    safe = escaper.escaped(chat) if escaper else chat
    if images and model.vision:
        tower = model.vision.tower
        placeholder = model.token_text(tower.token_id)
        text, order, real = chat_images.render(safe, len(images), dialect, placeholder, tower.frame)
        images = [images[index] for index in order]
    else:
        text, real = dialect.render(safe), None
    tokenizer = escaper.tokenizer if escaper else model.tokenizer_for("messages")
    ids = _encode_text(text, False, "messages", tokenizer, max_len)  # the template writes any BOS
    reply = dialect.reply_format(chat, text, functions)
    return EncodedPrompt(ids, reply=reply, functions=tuple(functions)), images, real


def _check_past_calls(chat: Chat) -> None:
    given = (call.function.arguments for each in chat.messages for call in each.tool_calls or ())
    count = sum(text.count(mark) for text in given if isinstance(text, str) for mark in "[{,")
    if count > _MOST_ARGUMENT_VALUES:
        problem = f"has tool calls with more than {_MOST_ARGUMENT_VALUES} values in their arguments"
        raise RequestError("messages", problem)


def _encode_text(
    text: str, add_special_tokens: bool, field: str, tokenizer: Tokenizer, max_len: int | None
) -> list[int]:
    if max_len and tokenizer.surely_exceeds(text[:_LONGEST_TEXT], max_len):
        raise context_overflow(field, f"{len(text)} characters", max_len)
    if len(text) > _LONGEST_TEXT:
        problem = f"has {len(text)} characters, and at most {_LONGEST_TEXT} are tokenised"
        raise RequestError(field, problem)
    return tokenizer.encode(text, add_special_tokens) if text else []


def _pack(rows: list[list[float]], hidden: int) -> bytes:
    packed = []
    for index, row in enumerate(rows):
        if len(row) != hidden:
            raise RequestError("input_embeds", f"row {index} has {len(row)} values, not {hidden}")
        values = array("f", row)
        if not math.isfinite(sum(values)):
            raise RequestError("input_embeds", f"row {index} is not finite in float32")
        packed.append(values.tobytes())
    return b"".join(packed)
