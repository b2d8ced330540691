"""The real scheduler and runner in this process, and transformers to compare them with."""

import functools
import random
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from framework.config.compose import compose
from framework.engine.loop import Engine
from framework.factory.executor import build_executor
from framework.planner.planning import check, make_plan
from framework.protocol import LogprobsRequest, Progress, Sampling, Submit
from framework.scheduler.building import build_scheduler
from tests.support.checkpoints import model_class

GREEDY = Sampling(temperature=0)


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def first(self, name):
        return next(v for output in self.outputs if (v := getattr(output, name)) is not None)


def plan_for(path, *overrides, config_dirs=()):
    defaults = {"device": "cpu", "model.max_len": 1024, "cache.pool_tokens": 4096}
    chosen = defaults | dict(override.split("=", 1) for override in overrides)
    arguments = [f"model.path={path}", *(f"{k}={v}" for k, v in chosen.items())]
    return make_plan(compose(arguments, config_dirs))


def planned(overrides):
    """The planner's whole assessment, for overrides that are given in one string."""
    return check(compose(overrides.split()))


class LocalEngine:
    def __init__(self, plan, runner=None, grammars=None):
        self.plan, self.grammars = plan, grammars
        self.runner = runner or build_executor(plan)[0]
        self.restart()

    def restart(self, scheduler=None, cache=None):
        """A cold scheduler over the same runner, with limits no larger than the plan's."""
        cache = cache or self.plan.cache
        pool_tokens = cache.pool_tokens or cache.tokens_in(self.runner.pool.pages)
        plan = replace(self.plan, scheduler=scheduler or self.plan.scheduler, cache=cache)
        self.scheduler = build_scheduler(plan, pool_tokens)
        self.engine = Engine(self.scheduler, self.runner, self, self.grammars, steps_in_flight=2)
        self.commands, self.results = [], {}

    def restart_with_room(self, requests, positions):
        """With a pool that holds just so many requests of this length, and no snapshot."""
        cache, chunk = self.plan.cache, self.plan.scheduler.max_batch_tokens
        each = cache.pool_tokens_for(positions, chunk, restoring=False)
        self.restart(cache=replace(cache, pool_tokens=requests * each))

    def receive(self, timeout):
        commands, self.commands = self.commands, []
        return commands

    def send(self, event):
        for output in event.outputs if isinstance(event, Progress) else ():
            result = self.results[output.id]
            result.tokens += output.tokens
            result.logprobs += output.logprobs or []
            result.outputs.append(output)

    def run(self, *requests):
        """Each request is a dict of `Submit` fields; it is greedy unless it says otherwise."""
        ids = range(len(self.results), len(self.results) + len(requests))
        for id, fields in zip(ids, requests, strict=True):
            self.results[id] = Result()
            self.commands.append(Submit(id=id, **{"sampling": GREEDY} | fields))
        self.engine.turn()
        while not self.engine.idle:
            self.engine.turn()
        assert self.scheduler.stats().held_pages == 0
        return [self.results[id] for id in ids]

    def complete(self, prompts, max_tokens, top=0):
        asked = LogprobsRequest(top=top)
        return self.run(
            *({"prompt": p, "max_tokens": max_tokens, "logprobs": asked} for p in prompts)
        )


def random_prompts(*lengths, seed=0, vocabulary=300):
    rng = random.Random(seed)
    return [rng.choices(range(2, vocabulary), k=length) for length in lengths]


@functools.lru_cache(maxsize=2)
def reference_model(path, device="cpu", dtype=torch.float32):
    from transformers import AutoConfig

    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    kind = model_class(AutoConfig.from_pretrained(path))
    # Or on a machine with a GPU, transformers would want kernels from the hub.
    return kind.from_pretrained(path, **options, use_kernels=False).to(device).eval()


@torch.no_grad()
def reference_logprobs(model, tokens):
    """[len(tokens), vocabulary]: row p scores the token after position p."""
    logits = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
    return logits.float().log_softmax(-1).cpu()


def assert_same_as(model, prompts, results, tolerance=1e-3):
    """The tokens are transformers' greedy ones, and their logprobs are within `tolerance`."""
    for prompt, result in zip(prompts, results, strict=True):
        assert result.outputs[-1].finish == "length"
        expected = reference_logprobs(model, prompt + result.tokens[:-1])[len(prompt) - 1 :]
        assert result.tokens == expected.argmax(-1).tolist()
        found = torch.tensor([entry.logprob for entry in result.logprobs])
        torch.testing.assert_close(found, expected.amax(-1), atol=tolerance, rtol=0)
