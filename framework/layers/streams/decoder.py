"""A decoder whose residual is several streams, which all start as the embedding."""

from collections.abc import Sequence

from torch import Tensor

from framework.architecture import Architecture
from framework.layers.context import Batch, Context
from framework.layers.decoder import Decoder, build_layer, wanted_by
from framework.layers.streams.layer import ConnectionLayer
from partita_kernels.operands import Activations


class StreamDecoder(Decoder):
    def __init__(self, architecture: Architecture, context: Context) -> None:
        super().__init__(architecture, context)
        specs = [block.connection for block in architecture.blocks]
        specs += [architecture.final_connection] * architecture.has_head
        self._connections: list[ConnectionLayer] = [build_layer(s, context) for s in specs if s]
        self._norms = [self._first_norm, *(boundary.norm for boundary in self._boundaries)]
        self.parts = [*self.parts, *self._connections]

    def forward(
        self, residual: Tensor, batch: Batch, out: Tensor, only: Sequence[int] | None = None
    ) -> None:
        """Between stages, `residual` and `out` hold a token's streams side by side."""
        architecture = self.architecture
        streams = residual.unflatten(1, (-1, architecture.hidden))
        streams = streams.expand(-1, architecture.streams, -1).contiguous()
        for index in only or range(len(self.branches)):
            branch, connection = self.branches[index], self._connections[index]
            x, *kept = connection.read(streams)
            partials = branch(self._input(index, x), batch)
            streams = connection.write(streams, self._boundaries[index].reduced(partials), *kept)
        x = self._connections[-1].read(streams)[0] if architecture.has_head else streams.flatten(1)
        if norm := self._norms[-1]:
            norm(x[:, None], out=out)
        else:
            out.copy_(x)

    def _input(self, index: int, x: Tensor) -> Activations:
        """A block has no norm where its connection does that work."""
        branch = self.branches[index]
        if norm := self._norms[index]:
            return norm(x[:, None], **wanted_by(branch))
        quantized: Activations = self.context.ops.activation_quant.quantize(x, branch.encoding)
        return quantized._replace(plain=x)

    @property
    def ends_by_rows(self) -> bool:
        return False
