"""`task=bench`: how fast a deployment is, or any OpenAI-style server."""

import logging
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import structs

from framework.config.compose import Composed
from framework.config.convert import convert
from framework.config.overrides import read_assignments
from framework.config.values import Section
from framework.errors import ConfigError
from framework.files import check_distinct, write_json
from framework.measure.accuracy import SCORING_SERVER, Evaluator, Planner, Scoring
from framework.measure.endpoint import Endpoint
from framework.measure.launch import serve
from framework.measure.machine import count_gpus, describe_machine, gpu_bytes_in_use, resident_bytes
from framework.measure.results import Result
from framework.measure.speed import LoadGenerator
from framework.measure.summary import summary
from framework.measure.workloads import CLOSED_LOOP, Workload
from framework.planner.plan import Plan
from framework.planner.planning import make_plan

logger = logging.getLogger(__name__)

# The rest describes a deployment, and a running server has its own.
READ_WITH_URL = {"task", "workload", "slo", "seed", "output", "tp", "pp", "dp", "model.served_name"}
SLOW_ON_CPU_TOKENS = 50_000


class Options(Section, frozen=True, kw_only=True):
    url: str | None = None
    find_rate: bool = False
    accuracy: bool | None = None
    reference: dict[str, Any] | None = {}


def run(config: Composed) -> None:
    result = Benchmark(config).run()
    print(summary(result, config.slo))
    if config.output:
        write_json(Path(config.output), result)


class Benchmark:
    """Making one checks all that can be checked without starting a server."""

    def __init__(self, config: Composed, planner: Planner = make_plan) -> None:
        self._config = config
        self._options = options = convert(config.task.options, Options, "task")
        check_distinct(config.output, config.input, config.workload.path)
        if options.find_rate and not config.slo.limits_latency:
            raise ConfigError("task.find_rate=true needs a target, such as slo.ttft_ms=500")
        if options.find_rate and (config.workload.turns or 1) > 1:
            raise ConfigError(CLOSED_LOOP.format("task.find_rate=true"))
        implied = bool(config.slo.limits_accuracy or config.input or options.reference)
        if implied and options.accuracy is False:
            raise ConfigError(
                "task.accuracy=false contradicts input, task.reference or an accuracy limit in slo"
            )
        self._evaluator = None
        if options.url is not None:
            if implied or options.accuracy:
                raise ConfigError("accuracy cannot be measured through task.url; use task=eval")
            self._url, self.plan = _base_url(options.url), None
            self._workload = Workload(config.workload, config.seed, None)
            for key in (each.key for each in read_assignments(config.origin.overrides)):
                if not {key, key.partition(".")[0]} & READ_WITH_URL:
                    logger.warning("%s does not change the server at task.url", key)
            return
        self.plan = plan = planner(config)
        vocabulary = plan.checkpoint.architecture().vocabulary
        self._workload = Workload(config.workload, config.seed, vocabulary, config.lora.adapters)
        self._workload.check_fits(plan.max_len)
        if implied or options.accuracy:
            self._evaluator = Evaluator(config, plan, Scoring(reference=options.reference), planner)

    def run(self) -> Result:
        if self.plan:
            return self._run_own(self.plan)
        server = self._config.server
        result = self._time(Endpoint(self._url, server.api_key, server.admin_key))
        return structs.replace(result, gpus=count_gpus(self._config))

    def _run_own(self, plan: Plan) -> Result:
        config, evaluator = self._config, self._evaluator
        hardware, gpus = describe_machine(config, plan)
        workload = config.workload
        tokens = (workload.requests or 0) * ((workload.prompt_tokens or 0) + workload.output_tokens)
        if plan.device == "cpu" and tokens > SLOW_ON_CPU_TOKENS:
            logger.warning(
                "This workload is sized for a GPU. For a quicker one, lower workload.requests, "
                "workload.prompt_tokens and workload.output_tokens"
            )
        others = gpu_bytes_in_use() if plan.device == "cuda" else None
        with serve(config.origin, SCORING_SERVER if evaluator else {}) as server:
            result = structs.replace(
                self._time(server.endpoint),
                hardware=hardware,
                gpus=gpus,
                start_seconds=server.start_seconds,
                gpu_memory_bytes=None if others is None else max(gpu_bytes_in_use() - others, 0),
                host_memory_bytes=resident_bytes(server.pid),
            )
            if evaluator:
                evaluator.score(server.endpoint)
        return structs.replace(result, accuracy=evaluator.accuracy() if evaluator else None)

    def _time(self, endpoint: Endpoint) -> Result:
        config = self._config
        generator = LoadGenerator(endpoint, config.model.served_name, self._workload, config.slo)
        load, search = generator.run(self._options.find_rate)
        return Result(
            task="bench",
            model=generator.model,
            workload=config.workload.name,
            kv_tokens=generator.kv_tokens(),
            load=load,
            search=search,
        )


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or "@" in parts.netloc:  # not shown: it may hold a password
        raise ConfigError(
            "task.url: use the form http://127.0.0.1:8000, and give a key in PARTITA_API_KEY"
        )
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}"
