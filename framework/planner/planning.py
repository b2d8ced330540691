"""From a config to a plan, or to a refusal that says what would work."""

from dataclasses import replace

from msgspec import structs

from framework.config.schema import Config
from framework.errors import ConfigError
from framework.planner.alternatives import alternatives
from framework.planner.assessment import Assessment, assess
from framework.planner.backends import Triton
from framework.planner.hardware import find_hardware, on_real_gpu
from framework.planner.launch import check_launch
from framework.planner.placement import read_counts
from framework.planner.plan import Launch, Plan
from framework.planner.source import find_source
from framework.planner.toolchain import check_compiler
from framework.processes import without_gc

ALONE = Launch()


class Refusal(ConfigError):
    def __init__(self, cause: str, overrides: list[str], assessment: Assessment | None) -> None:
        self.cause, self.alternatives = cause, overrides
        self.assessment = assessment  # None when the config is unsupported, not too large
        lines = "".join(f"\n  {line}" for line in overrides)
        super().__init__(f"{cause}.\nEach of these would work:{lines}" if lines else cause)


def make_plan(config: Config, launch: Launch = ALONE) -> Plan:
    """The plan to run here and now. Refusals come before any download."""
    check_launch(launch, config.ranks)
    with without_gc():
        return structs.replace(_plan_here(config, launch.nodes), launch=launch)


def _plan_here(config: Config, nodes: int) -> Plan:
    offline = check(config, nodes=nodes).plan
    if config.hardware.gpu:
        config = on_real_gpu(config)
    elif config.model.preset is None or offline.checkpoint.random_weights:
        return offline
    # Real weights are read by their own config.json, not by the preset's copy of it.
    return check(config, trust_preset=offline.checkpoint.random_weights, nodes=nodes).plan


def check(config: Config, *, trust_preset: bool = True, nodes: int = 1) -> Assessment:
    """Plan for the hardware that the config names, which need not be this machine's."""
    hardware = find_hardware(config, nodes)
    if hardware.gpu_count and not hardware.why_older_than(Triton.MIN_SM):
        check_compiler(config.cache_dir)
    source = find_source(config, trust_preset=trust_preset)
    try:
        assessment = assess(config, source, hardware)
    except ConfigError as error:
        raise Refusal(str(error), alternatives(config, source, hardware, None), None) from None
    if cause := assessment.shortfall:
        overrides = alternatives(config, source, hardware, assessment)
        if not overrides and not config.hardware.gpu:
            cause += ". To find a machine that holds it, use task=plan hardware=h200"
        raise Refusal(cause, overrides, assessment)
    if path := config.parallel.expert_counts:
        counts = read_counts(path, source.architecture)
        parallel = structs.replace(assessment.plan.parallel, expert_counts=counts)
        return replace(assessment, plan=structs.replace(assessment.plan, parallel=parallel))
    return assessment
