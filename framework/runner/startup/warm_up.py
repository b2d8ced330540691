"""Getting a GPU rank ready: compile, measure the peak, size the KV pool, and capture graphs."""

import torch

from framework.arithmetic import cdiv
from framework.errors import ConfigError
from framework.planner.plan import Plan
from framework.protocol import LogprobsRequest, Sampling, Submit
from framework.runner.runner import Runner
from framework.scheduler.step import PADDING_PAGE, Admission, Step

CONTEXT_BYTES = 512 << 20  # the CUDA context, which exists before anything can be measured
GRAPH_BYTES_A_BLOCK = 48 << 10  # the driver's own copy of a block's launches, in each graph
SPARE_BYTES = 256 << 20
FRAGMENTATION = 1.15


def precompile(runner: Runner) -> None:
    """Launch every kernel variant that a step can need, on a few blocks and without inputs."""
    blocks = runner.model.distinct_blocks()
    for shape in runner.buffers.buckets.shapes():
        runner.run_model(shape, blocks)
    if runner.model.architecture.has_head:
        runner.model.precompile_head()
        runner.sampler.precompile()
    for hook in runner.hooks:
        hook.precompile()
        for function, *arguments in hook.calls():
            function(*arguments)


def _on_padding(plan: Plan, request: Submit, sequences: int) -> Step:
    """So many of this request's prompts, all on the padding page."""
    rows, length = list(range(sequences)), len(request.prompt)
    pages = [
        [PADDING_PAGE] * group.pages * group.most_blocks(length, length, plan.cache.page_size)
        for group in plan.cache.groups
    ]
    return Step(
        rows=rows,
        starts=[0] * sequences,
        counts=[length] * sequences,
        samples=[True] * sequences,
        admissions=[Admission(row, request, []) for row in rows],
        page_grants=[(row, group, 0, own) for row in rows for group, own in enumerate(pages)],
    )


def _heaviest_step(plan: Plan) -> Step:
    """The most tokens and sequences, with every sampling feature."""
    sequences, tokens = plan.scheduler.max_running, plan.scheduler.max_batch_tokens
    each = max(1, min(tokens // sequences, plan.max_len - 1))
    sampling = Sampling(top_k=2, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1.0})
    logprobs = LogprobsRequest(top=1, token_ids=(0,), mode="processed")
    request = Submit(id=0, prompt=[0] * each, max_tokens=1, sampling=sampling, logprobs=logprobs)
    return _on_padding(plan, request, sequences)


def measure_workspace(runner: Runner, plan: Plan) -> int:
    """Bytes that steps need beyond weights and KV. The run also loads torch's own kernels."""
    peaks = []
    mask = b"\xff" * (cdiv(runner.model.architecture.vocabulary, 32) * 4)
    step = _heaviest_step(plan)
    for stage in (
        lambda: runner.forward(step),
        lambda: runner.sample(dict.fromkeys(step.rows, mask)).wait(),
    ):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        stage()
        torch.cuda.synchronize()
        peaks.append(torch.cuda.max_memory_reserved() - before)
    torch.cuda.empty_cache()
    # Graphs keep their memory to themselves, so the sampler's adds to the forward pass's.
    graphs = len(runner.buffers.buckets.shapes()) * len(runner.model.branches) * GRAPH_BYTES_A_BLOCK
    peaks[1] = peaks[1] * plan.max_decodes // plan.scheduler.max_running  # drafts sample too
    peaks += (hook.workspace_bytes for hook in runner.hooks)
    return int(sum(peaks) * FRAGMENTATION) + graphs * plan.cuda_graphs


def affordable_pages(runner: Runner, plan: Plan, workspace: int, free_at_start: int) -> int:
    free, total = torch.cuda.mem_get_info()
    own = max(free_at_start - free, torch.cuda.memory_reserved()) + CONTEXT_BYTES
    if plan.parallel.share_device:  # what is free says nothing of this rank alone
        on_node = cdiv(plan.parallel.ranks, plan.launch.nodes)
        sharing = cdiv(on_node, torch.cuda.device_count())
        free, total = free // sharing, total // sharing
        own = torch.cuda.memory_reserved() + CONTEXT_BYTES
    page_bytes, cache = runner.pool.layout.page_bytes, plan.cache
    available = free - SPARE_BYTES - workspace
    if (wanted := plan.cache.pool_tokens) is not None:
        if cache.pool_pages(wanted) * page_bytes > available:
            most = cache.tokens_in(max(0, available // page_bytes))
            raise ConfigError(f"cache.pool_tokens={wanted}: the GPU has room for {most} tokens")
        return cache.pool_pages(wanted)
    room = min(int(plan.memory_fraction * total) - own - workspace, available)
    tokens = cache.tokens_in(room // page_bytes - runner.pool.spare_pages)
    if tokens < cache.pool_tokens_for(2, plan.scheduler.max_batch_tokens):
        raise ConfigError(
            f"memory_fraction={plan.memory_fraction} leaves no room for the KV cache: of the GPU's "
            f"{total / 1e9:.1f} GB, this rank holds {own / 1e9:.1f}, its steps need "
            f"{workspace / 1e9:.1f} more, and {free / 1e9:.1f} are free; raise it, lower "
            "scheduler.max_batch_tokens, or stop other programs on the GPU"
        )
    return cache.pool_pages(tokens)


def capture_graphs(runner: Runner, plan: Plan) -> None:
    for shape in filter(runner.buffers.metadata.captures, runner.buffers.buckets.shapes()):
        if not plan.parallel.sizes_vary(shape.mixed):
            runner.graphs.capture(runner.run_model, shape)
    calls = [call for hook in runner.hooks for call in hook.calls()]
    if runner.model.architecture.has_head:
        calls += runner.sampler.calls()
    for call in calls:
        runner.graphs.capture(*call)


def prime(runner: Runner, plan: Plan) -> None:
    """Pay what the first request would: the allocators' first blocks, and each path's first run."""
    sizes = [1 << power for power in range(2, (32 * plan.max_len).bit_length())]
    held = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes * 2]
    del held  # torch keeps freed blocks, by powers of two
    for length in (min(2, plan.max_len - 1, plan.scheduler.max_batch_tokens), 1):
        request = Submit(id=0, prompt=[0] * length, max_tokens=1, sampling=Sampling())
        runner.forward(_on_padding(plan, request, 1))
        runner.sample({}).wait()
