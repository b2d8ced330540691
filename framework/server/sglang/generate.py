"""/generate"""

import base64
import struct
from collections.abc import Sequence
from typing import Any

from framework.frontend.call import Call
from framework.frontend.checks import check_range
from framework.frontend.choice import Choice, Delta
from framework.frontend.errors import RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.json_input import convert
from framework.frontend.request import Job
from framework.protocol import LogprobsMode, LogprobsRequest, TokenLogprobs
from framework.server.sglang.bodies import SAMPLING_NAMES, Inputs, RequestBatch, read_sampling
from framework.server.wire import Exchange, finite

DEFAULT_MAX_TOKENS = 128  # SGLang's


class GenerateBody(Inputs, kw_only=True):
    sampling_params: dict[str, Any] | list[dict[str, Any]] = {}
    stream: bool = False
    incremental: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[Any] = []
    return_text_in_logprobs: bool = False
    logprobs_mode: LogprobsMode = "temperature"
    return_routed_experts: bool = False


class Generate(Exchange):
    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        asked = self._asked = convert(body, GenerateBody)
        batch = self._batch = RequestBatch(body, asked, frontend, request_id, samples=True)
        super().__init__(frontend, body, batch.name)
        self.stream = asked.stream
        self.field_names = SAMPLING_NAMES | {"prompt": batch.field, "logprobs": "top_logprobs_num"}
        if isinstance(asked.sampling_params, dict):
            params = batch.each("", read_sampling(asked.sampling_params, asked))
        else:
            listed = batch.each("sampling_params", asked.sampling_params)
            params = [read_sampling(values, asked) for values in listed]
        requests = self._logprob_requests()
        self.jobs = [
            Job(
                prompt=prompt,
                params=each,
                name=name,
                images=images,
                default_max_tokens=DEFAULT_MAX_TOKENS,
                logprobs=logprobs,
                return_experts=asked.return_routed_experts,
            )
            for prompt, each, name, images, logprobs in zip(
                batch.prompts, params, batch.names, batch.images, requests, strict=True
            )
        ]
        batch.choose_adapters(self.jobs)
        self._texts: dict[int, str] = {}  # by choice: all of its text so far
        self._scores: dict[int, dict[str, Any]] = {}  # and its logprobs, rendered once each

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        replies = [self._reply(call, delta) for delta in deltas]
        return replies if self._several(call) else replies[0]

    def event(self, call: Call, delta: Delta) -> Any:
        reply = self._reply(call, delta)
        return reply | {"index": delta.choice.index} if self._several(call) else reply

    def _several(self, call: Call) -> bool:
        return not self._batch.single or len(call.choices) > 1

    def _logprob_requests(self) -> list[LogprobsRequest | None]:
        asked, batch = self._asked, self._batch
        ids = asked.token_ids_logprob
        per_prompt = any(each is None or isinstance(each, list) for each in ids[:1])
        listed = ids if per_prompt else [ids]
        chosen = convert(listed, list[tuple[int, ...] | None], "token_ids_logprob")
        chosen *= 1 if per_prompt else len(batch.prompts)
        requests: list[LogprobsRequest | None] = []
        for wanted, start, top, token_ids in zip(
            batch.each("return_logprob", asked.return_logprob),
            batch.each("logprob_start_len", asked.logprob_start_len),
            batch.each("top_logprobs_num", asked.top_logprobs_num),
            batch.each("token_ids_logprob", chosen),
            strict=True,
        ):
            check_range("logprob_start_len", start, -1, self.frontend.ready.max_len)
            if wanted and start >= 0 and batch.field == "input_embeds":
                raise RequestError("logprob_start_len", "embeddings have no tokens to score")
            # SGLang lists the token at `start` too, but with no logprob.
            request = LogprobsRequest(
                top=top,
                token_ids=token_ids or (),
                mode=asked.logprobs_mode,
                prompt_from=start + 1 if start >= 0 else None,
            )
            requests.append(request if wanted else None)
        return requests

    def _reply(self, call: Call, delta: Delta) -> dict[str, Any]:
        choice, text, tokens = delta.choice, delta.text, delta.tokens
        if not self._asked.incremental:
            text = self._texts[choice.index] = self._texts.get(choice.index, "") + text
            tokens = choice.tokens
        meta: dict[str, Any] = {
            "id": choice.admitted.job.name,
            "finish_reason": _finish_reason(choice) if delta.finish else None,
            "prompt_tokens": len(choice.prompt),
            "completion_tokens": len(choice.tokens),
            "cached_tokens": choice.cached_tokens,
            "weight_version": choice.weight_version,
        }
        if wanted := choice.admitted.job.logprobs:
            meta |= self._logprobs(delta, wanted)
        if delta.finish:
            meta["e2e_latency"] = call.seconds
            if self._asked.return_routed_experts:
                meta |= _experts(choice.experts)
        return {"text": text, "output_ids": tokens, "meta_info": meta}

    def _logprobs(self, delta: Delta, wanted: LogprobsRequest) -> dict[str, Any]:
        choice = delta.choice
        new = self._lists("output", delta.tokens, delta.logprobs, wanted)
        if delta.first:
            tokens = [] if wanted.prompt_from is None else choice.prompt[wanted.prompt_from - 1 :]
            scores = choice.prompt_logprobs
            unscored = [None] * (len(tokens) - len(scores))
            new |= self._lists("input", tokens, [*unscored, *scores], wanted)
            if scores:
                mean = sum(score.logprob for score in scores) / len(scores)
                new["input_mean_logprob"] = finite(mean)
        if self._asked.incremental:
            return new
        if delta.first:
            self._scores[choice.index] = new
        else:
            for key, entries in new.items():
                self._scores[choice.index][key] += entries
        return self._scores[choice.index]

    def _lists(
        self,
        side: str,
        tokens: list[int],
        scores: Sequence[TokenLogprobs | None],
        wanted: LogprobsRequest,
    ) -> dict[str, Any]:
        entry = self._entry
        own = list(map(entry, [s.logprob if s else None for s in scores], tokens))
        lists: dict[str, Any] = {f"{side}_token_logprobs": own}
        if wanted.top:
            top = [s and list(map(entry, s.top_logprobs, s.top_ids)) for s in scores]
            lists[f"{side}_top_logprobs"] = top
        if wanted.token_ids:
            chosen = [s and list(map(entry, s.requested, wanted.token_ids)) for s in scores]
            lists[f"{side}_token_ids_logprobs"] = chosen
        return lists

    def _entry(self, logprob: float | None, token: int) -> tuple[float | None, int, str | None]:
        text = self.model.token_text(token) if self._asked.return_text_in_logprobs else None
        return None if logprob is None else finite(logprob), token, text


def _finish_reason(choice: Choice) -> dict[str, Any]:
    if choice.finish == "length":
        return {"type": "length", "length": len(choice.tokens)}
    if choice.finish == "abort":
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    return {"type": "stop", "matched": choice.matched}


def _experts(experts: list[list[list[int]]]) -> dict[str, Any]:
    flat = [expert for position in experts for layer in position for expert in layer]
    shape = [len(experts), len(experts[0]), len(experts[0][0])] if experts else [0, 0, 0]
    packed = base64.b64encode(struct.pack(f"<{len(flat)}i", *flat)).decode()
    return {"routed_experts": packed, "routed_experts_shape": shape}
