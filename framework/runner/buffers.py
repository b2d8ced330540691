"""The device memory that steps read and write, at addresses that graphs can rely on."""

import torch

from framework.architecture import Shard
from framework.arithmetic import round_up
from framework.layers.decoder import Decoder
from framework.planner.cache_layout import lay_out
from framework.planner.plan import Plan
from framework.runner.cache.metadata import BackendFactory, CacheMetadata
from framework.runner.cache.pool import DevicePool
from framework.runner.graphs import Buckets, Graphs
from framework.runner.inputs import Inputs
from framework.runner.mapped import Outbox
from framework.runner.tables import Tables


class Buffers:
    """What the runner shares with the sampler and the hooks."""

    def __init__(self, model: Decoder, plan: Plan, attention: BackendFactory, padded: bool) -> None:
        """With `padded`, steps take one of a few shapes, which can be compiled and captured."""
        self.context = context = model.context
        architecture, device = model.architecture, context.device
        tokens = plan.scheduler.max_batch_tokens
        self.buckets, self.graphs = Buckets(plan.max_decodes, tokens, padded), Graphs()
        self.pool = DevicePool(lay_out(plan, architecture), plan, device)
        self.tables = Tables(plan, self.pool.table_keys.values(), device)
        self.metadata = CacheMetadata(
            architecture.caches(Shard()), self.pool, self.tables, context, plan, attention
        )
        self.inputs = Inputs(self.metadata, self.buckets.roomiest(), plan, device)
        self.outbox = Outbox(plan.parallel.pp + 2, plan.max_decodes, device)
        # Holds the given embeddings before a forward pass, and the final hidden states after it.
        self.hidden = torch.zeros(tokens, architecture.hidden, dtype=context.dtype, device=device)
        # What passes between pipeline stages: every stream of the residual.
        self.carried = self.hidden
        if architecture.streams > 1 and plan.parallel.pp > 1:
            self.carried = self.hidden.new_zeros(tokens, architecture.streams * architecture.hidden)
        self.inlet = self.hidden if architecture.has_embedding else self.carried
        self.outlet = self.hidden if architecture.has_head else self.carried
        pairs = tokens * max((layer.router.choices for layer in model.moe_layers), default=0)
        shape = (len(model.moe_layers), round_up(pairs, 4))
        self.expert_ids = torch.zeros(shape, dtype=torch.int32, device=device)
