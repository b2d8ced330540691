"""The one gate for every route and the Python API. Past it, no input can fail a step."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from msgspec import structs

from framework.config.server import Limits
from framework.frontend.bans import ban_field, with_bans
from framework.frontend.chat.constraint import chat_grammar
from framework.frontend.chat.messages import Chat
from framework.frontend.chat.reply import ReplyFormat
from framework.frontend.checks import (
    CONTEXT_OVERFLOW,
    LONGEST_SALT,
    check_length,
    check_range,
    check_token_ids,
    check_truncation,
)
from framework.frontend.errors import RequestError
from framework.frontend.grammars import GRAMMAR_FIELDS, Grammars
from framework.frontend.images.sources import ProcessedImage
from framework.frontend.model import ServedModel
from framework.frontend.prompts import EncodedPrompt, encode_prompt, encoding_work, image_sources
from framework.frontend.request import Job, Params, as_list
from framework.frontend.sampling import resolve_sampling
from framework.frontend.sizes import check_biases, check_expansion
from framework.frontend.stops import Pattern
from framework.protocol import Grammar, LogprobsRequest, Sampling, Submit

_INLINE_WORK = 1024  # under a millisecond, which is less than a thread would add
_HUGE_WORK = 2**21  # larger ones share one thread, or they would take all threads and memory
_JOBS_AT_ONCE = 32  # then the event loop gets a turn


@dataclass(slots=True)
class Admitted:
    """A job that is safe to run."""

    job: Job
    submit: Submit  # each sequence then gets its own id and seed
    reply: ReplyFormat | None
    stop_patterns: dict[str, Pattern]
    special_in_stops: dict[int, str]
    grammar_field: str  # to blame if the engine cannot follow the grammar


@dataclass(slots=True)
class _Checked:
    """What follows from `Params` alone, and so is shared by a batch of prompts."""

    sampling: Sampling
    stop_token_ids: tuple[int, ...]
    stop_patterns: dict[str, Pattern]
    special_in_stops: dict[int, str]
    grammar: Grammar | None


class Gate:
    def __init__(self, model: ServedModel, max_len: int, limits: Limits, replicas: int = 1) -> None:
        self._replicas = replicas
        self._model, self._max_len, self._limits = model, max_len, limits
        self._eos_ids = model.eos_ids
        self._sampling_defaults = model.defaults.sampling()
        self._huge_prompts = ThreadPoolExecutor(1, thread_name_prefix="huge-prompt")
        self._grammars = Grammars(limits)
        self._image_loader = None
        if model.vision:
            from framework.frontend.images.loading import ImageLoader  # it imports Pillow

            self._image_loader = ImageLoader(model.vision, limits)

    async def admit(self, jobs: Sequence[Job]) -> list[Admitted]:
        """All of the jobs, or a refusal. The cheap checks come first."""
        self.check_count(len(jobs))
        checked: dict[int, _Checked] = {}
        if not all(job.pooling for job in jobs):
            self._model.abilities.check("generate")
        for job in jobs:
            check_range("n", job.params.n, 1, self._limits.n, "server.limits.n")
        check_biases(jobs, self._limits)
        for count, job in enumerate(jobs, 1):
            if count % _JOBS_AT_ONCE == 0:
                await asyncio.sleep(0)
            if id(job.params) not in checked:
                checked[id(job.params)] = await self._check_params(job.params)
            self._check_extras(job)
        if (count := sum(job.params.n for job in jobs)) > (most := self._limits.sequences):
            problem = f"asks for {count} replies in all, over {most} (server.limits.sequences)"
            raise RequestError("n", problem)
        prompts = await self.encode(jobs, self._max_len)
        pairs = zip(jobs, prompts, strict=True)
        admitted = [await self._admit(job, each, checked[id(job.params)]) for job, each in pairs]
        check_expansion([(each.job.params.n, each.submit) for each in admitted], self._limits)
        return admitted

    def check_count(self, prompts: int, field: str = "prompt") -> None:
        if not prompts:
            raise RequestError(field, "must not be empty")
        if prompts > (most := self._limits.prompts):
            problem = f"has {prompts} prompts, over {most} (server.limits.prompts)"
            raise RequestError(field, problem)

    async def encode(self, jobs: Sequence[Job], max_len: int) -> list[EncodedPrompt]:
        images = await self._load_images(jobs)

        def encode_all() -> list[EncodedPrompt]:
            pairs = zip(jobs, images, strict=True)
            return [encode_prompt(job, self._model, max_len, own) for job, own in pairs]

        work = sum(encoding_work(job.prompt) + 16 for job in jobs)
        if work <= _INLINE_WORK and not any(images):
            return encode_all()
        threads = self._huge_prompts if work > _HUGE_WORK else None
        return await asyncio.get_running_loop().run_in_executor(threads, encode_all)

    def close(self) -> None:
        self._grammars.close()
        if self._image_loader:
            self._image_loader.close()

    async def _load_images(self, jobs: Sequence[Job]) -> Sequence[Sequence[ProcessedImage]]:
        sources = list(map(image_sources, jobs))
        if not any(sources):
            return [()] * len(jobs)
        if self._image_loader is None:
            first = next(filter(None, sources))[0]
            raise first.refusal("is an image, and this model is served without a vision tower")
        return await self._image_loader.load(sources, [job.params.n for job in jobs])

    async def _admit(self, job: Job, prompt: EncodedPrompt, checked: _Checked) -> Admitted:
        params, grammar = job.params, checked.grammar
        field = GRAMMAR_FIELDS[grammar.kind] if grammar else "tools"
        if isinstance(job.prompt, Chat) and prompt.reply:
            grammar = await chat_grammar(
                job.prompt,
                prompt.reply,
                prompt.functions,
                answer=grammar,
                field=field,
                tokenizer=self._model.tokenizer_for("messages"),
                grammars=self._grammars,
            )
        if grammar and params.min_tokens:
            raise RequestError("min_tokens", "cannot be used with a grammar, which ends the reply")
        if grammar and (bans := ban_field(params)):
            raise RequestError(bans, "cannot be used with a grammar, which may need those tokens")
        submit = Submit(
            id=0,
            prompt=prompt.ids,
            max_tokens=self._max_tokens(job, len(prompt.ids)),
            min_tokens=params.min_tokens,
            stop_token_ids=checked.stop_token_ids,
            sampling=checked.sampling,
            logprobs=_within_prompt(job.logprobs, len(prompt.ids)),
            grammar=grammar,
            pooling=job.pooling,
            pool_from=job.pool_from,
            pool_head=job.pool_head,
            second_segment=job.second_segment,
            images=prompt.images,
            embeddings=prompt.embeddings,
            return_experts=job.return_experts,
            cache_salt=params.cache_salt,
            priority=params.priority,
            replica=params.data_parallel_rank,
        )
        patterns, special = checked.stop_patterns, checked.special_in_stops
        return Admitted(job, submit, prompt.reply, patterns, special, field)

    async def _check_params(self, params: Params) -> _Checked:
        model = self._model
        check_range("priority", params.priority, -(2**31), 2**31 - 1)
        if params.data_parallel_rank is not None:
            check_range("data_parallel_rank", params.data_parallel_rank, 0, self._replicas - 1)
        check_length("cache_salt", params.cache_salt, LONGEST_SALT)
        sampling = resolve_sampling(params, self._sampling_defaults, model.vocabulary)
        stop_ids = () if params.ignore_eos else self._eos_ids
        if params.stop_token_ids:
            check_token_ids("stop_token_ids", params.stop_token_ids, model.vocabulary)
            stop_ids = tuple({*stop_ids, *params.stop_token_ids})
            if params.min_tokens and len(stop_ids) == model.vocabulary:
                raise RequestError("stop_token_ids", "leave no token for min_tokens")
        if ban_field(params):
            sampling = await asyncio.to_thread(with_bans, sampling, params, model, stop_ids)
        check_truncation(params.truncate_prompt_tokens, self._max_len)
        for field in ("stop", "stop_regex"):
            if stops := getattr(params, field):
                self._check_stops(field, as_list(stops))
        regexes = as_list(params.stop_regex or [])
        patterns = {regex: await self._grammars.stop_pattern(regex) for regex in regexes}
        grammar = await self._grammars.requested(params)
        if grammar:
            model.tokenizer_for(GRAMMAR_FIELDS[grammar.kind])
        special = {}
        if params.stop:
            special = model.tokenizer_for("stop").special_in(as_list(params.stop))
        return _Checked(sampling, stop_ids, patterns, special, grammar)

    def _check_stops(self, field: str, stops: list[str]) -> None:
        self._model.tokenizer_for(field)
        if len(stops) > (most := self._limits.stop_strings):
            problem = f"has {len(stops)} entries, over {most} (server.limits.stop_strings)"
            raise RequestError(field, problem)
        if not all(0 < len(stop) <= self._limits.stop_chars for stop in stops):
            size = f"1 to {self._limits.stop_chars} characters (server.limits.stop_chars)"
            raise RequestError(field, f"each must have {size}")

    def _check_extras(self, job: Job) -> None:
        if job.return_experts and not self._model.has_experts:
            raise RequestError("return_routed_experts", "this model has no experts")
        if (wanted := job.logprobs) is None:
            return
        most = min(self._limits.logprobs, self._model.vocabulary)
        check_range("logprobs", wanted.top, 0, most, "server.limits.logprobs")
        if len(wanted.token_ids) > (most := self._limits.token_ids_logprob):
            problem = f"has more than {most} ids (server.limits.token_ids_logprob)"
            raise RequestError("token_ids_logprob", problem)
        check_token_ids("token_ids_logprob", wanted.token_ids, self._model.vocabulary)

    def _max_tokens(self, job: Job, prompt_tokens: int) -> int:
        room, count = self._max_len - prompt_tokens, job.params.max_tokens
        if count is None:
            usual = job.default_max_tokens or self._model.defaults.max_new_tokens or room
            count = max(min(max(usual, job.params.min_tokens), room), 1)
        context = f"this model's {CONTEXT_OVERFLOW} is {self._max_len}"
        context += f"; the prompt has {prompt_tokens}"
        # Clients shorten their history on those words, which cannot help a negative count.
        check_range("max_tokens", count, 0, room, context if count >= 0 else "")
        check_range("min_tokens", job.params.min_tokens, 0, count)
        return count


def _within_prompt(wanted: LogprobsRequest | None, length: int) -> LogprobsRequest | None:
    if wanted is None or wanted.prompt_from is None:
        return wanted
    start = max(wanted.prompt_from, 1)  # nothing predicts the first token
    return structs.replace(wanted, prompt_from=start if start < length else None)
