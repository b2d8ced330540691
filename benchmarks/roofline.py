"""The limit of each workload on one H100, for any model. It needs no GPU and no weights.

    python -m benchmarks.roofline model=gemma4_26b_a4b quant=fp8

Every client is always busy. Long prompts fill steps of their own. Short ones share the decodes'
steps, in the chunks that cost least.
"""

import sys
from math import ceil
from statistics import fmean

from framework.config.compose import compose
from framework.config.measuring import WorkloadConfig
from framework.measure.workloads import PREFIX_GROUPS, TURN_TOKENS
from framework.planner.planning import check
from framework.planner.roofline import StepTimes

WORKLOADS = ("single", "chat", "batch", "prefill", "prefix", "long", "agent")
LONGEST_SHARING_PROMPT = 2048


def limit(times: StepTimes, workload: WorkloadConfig, step_tokens: int) -> float:
    """Output tokens a second, or prompt tokens where the output is one token."""
    assert workload.prompt_tokens
    clients, outputs, turns = workload.clients, workload.output_tokens, workload.turns or 1
    prefix, added = workload.prefix_tokens, (turns - 1) * TURN_TOKENS
    computed = workload.prompt_tokens + added
    attention = fmean(times.attention(prefix + computed * part // 128) for part in range(1, 128, 2))
    alone = times.gemms(step_tokens, 1) / step_tokens
    if outputs == 1:
        return 1 / (alone + attention)
    own = workload.prompt_tokens + (added + outputs) // 2
    contexts = map(times.cache_reads, (prefix + own, prefix, own))
    reads = sum(
        min(clients * whole, PREFIX_GROUPS * shared + clients * rest)
        for whole, shared, rest in zip(*contexts, strict=True)
    )
    prompts = clients * computed / (turns * outputs)  # their tokens, for each step of decodes
    decodes = times.gemms(clients, clients)
    gemms = decodes + prompts * alone
    if workload.prompt_tokens <= LONGEST_SHARING_PROMPT and clients > 1:
        for chunk in range(ceil(prompts), step_tokens - clients, 32):
            mixed = times.gemms(clients + chunk, clients)
            gemms = min(gemms, decodes + (mixed - decodes) * prompts / chunk)
    return clients / (gemms + reads + prompts * attention)


def main() -> None:
    fixed = ["hardware=h100", "model.weights=random", "model.max_len=32768"]
    assessment = check(compose([*fixed, *sys.argv[1:]]))
    times, step_tokens = StepTimes(assessment), assessment.plan.scheduler.max_batch_tokens
    for name in WORKLOADS:
        print(f"{name:8}{limit(times, compose([f'workload={name}']).workload, step_tokens):10,.0f}")


if __name__ == "__main__":
    main()
