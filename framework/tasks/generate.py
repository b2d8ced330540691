"""`task=generate`: answer one `prompt`, or every request in the JSONL file `input`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import uvloop
from msgspec import Meta, structs

from framework.config.convert import convert
from framework.config.schema import Config
from framework.config.values import Section
from framework.errors import ConfigError
from framework.factory.nodes import plan_or_relay
from framework.factory.service import Service
from framework.files import write_whole
from framework.frontend.chat.template import chosen_source
from framework.frontend.checks import check_range
from framework.frontend.errors import RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.json_input import check_plain
from framework.frontend.sampling import RANGES
from framework.measure.identity import digest, stamp
from framework.planner.launch import torchrun_launch
from framework.planner.plan import Plan
from framework.server.batch.files import ResultFile, read_lines
from framework.server.batch.lines import Answerer
from framework.server.batch.run import run_batch

MODEL_KEYS = (
    "revision",
    "weights",
    "max_len",
    "escape_special_tokens",
    "tool_parser",
    "reasoning_parser",
    "config_overrides",
    "generation_overrides",
)
LATER_KEYS = ("max_image_tokens", "reranker")  # only when set, so that older results resume


class Options(Section, frozen=True, kw_only=True):
    """All but `chat` apply to each request that does not set its own."""

    chat: bool | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None

    def sampling(self) -> dict[str, Any]:
        values = structs.asdict(self)
        return {key: values[key] for key in (*RANGES, "seed") if values.get(key) is not None}


def run(config: Config) -> None:
    options = convert(config.task.options, Options, "task")
    if (config.prompt is None) == (config.input is None):
        raise ConfigError('task=generate needs either prompt="Some text" or input=<file.jsonl>')
    if config.prompt == "":
        raise ConfigError('prompt is empty; use prompt="Some text"')
    if config.input and options.chat is not None:
        raise ConfigError('task.chat is for prompt=; in a file, give a chat as {"messages": [...]}')
    try:
        check_plain(config.prompt, 1, "prompt")
        for key, value in options.sampling().items():
            check_range(f"task.{key}", value, *RANGES.get(key, (value, value)))
    except RequestError as error:
        raise ConfigError(str(error)) from None
    if config.input:
        _answer_file(config, options, Path(config.input))
    elif plan := plan_or_relay(config):
        uvloop.run(_answer_prompt(config, plan, options))


def _answer_file(config: Config, options: Options, path: Path) -> None:
    lines = [] if torchrun_launch().index else read_lines(path)  # only the first node needs it
    if (plan := plan_or_relay(config)) is None:
        return

    async def answer(results: ResultFile) -> None:
        service = Service(config, plan, shared=False)
        try:
            answerer = Answerer(await service.start(), options.sampling(), options.max_tokens)
            running = plan.scheduler.max_running * len(plan.parallel.leads)
            await run_batch(answerer, lines, results, running)
        finally:
            await service.close()

    output = Path(config.output) if config.output else None
    with ResultFile(output, lines, path, _settings(config, plan)) as results:
        if not results.complete or plan.launch.count > 1:  # other nodes wait to be joined
            uvloop.run(answer(results))
        results.log_summary()


def _settings(config: Config, plan: Plan) -> dict[str, Any]:
    """What shapes the results. Memory, batching, kernels and ranks may change between runs."""
    model, checkpoint = config.model, plan.checkpoint
    folders = [Path(folder) for folder in (checkpoint.path, *config.lora.adapters.values())]
    return {
        **{f"task.{key}": value for key, value in config.task.options.items()},
        **{f"model.{key}": getattr(model, key) for key in MODEL_KEYS},
        **{f"model.{key}": value for key in LATER_KEYS if (value := getattr(model, key))},
        "model.path": checkpoint.path,
        "model.chat_template": model.chat_template and digest(chosen_source(model.chat_template)),
        "the fingerprint of the weights' files": digest(
            [stamp(folder, "*.safetensors") for folder in folders]
        ),
        "seed": config.seed if checkpoint.random_weights else None,
        "dtype": plan.dtype,
        "quant": plan.quantization.name,
        "quant.scheme": config.quant.scheme,
        "quant.modules": config.quant.modules,
        "cache.dtype": config.cache.dtype,
        "lora.adapters": config.lora.adapters,
    }


async def _answer_prompt(config: Config, plan: Plan, options: Options) -> None:
    service = Service(config, plan, shared=False)
    try:
        text = await _print_reply(await service.start(), config.prompt or "", options)
    finally:
        await service.close()
    if config.output:
        write_whole(Path(config.output), text.encode())


async def _print_reply(frontend: Frontend, prompt: str, options: Options) -> str:
    """The answer goes to standard output as it comes, and any reasoning to standard error."""
    as_chat = frontend.model.dialect is not None if options.chat is None else options.chat
    body = {"messages": [{"role": "user", "content": prompt}]} if as_chat else {"prompt": prompt}
    answerer = Answerer(frontend, options.sampling(), options.max_tokens)
    call = await answerer.exchange(body, "prompt").submit()
    text = ""
    while not call.over:
        await call.wait()
        for delta in call.read():
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
            print(delta.text, end="", flush=True)
            text += delta.text
    print()
    return text + "\n"
