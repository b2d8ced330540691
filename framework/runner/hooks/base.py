"""How a feature joins a step. The runner calls its hooks in order, and knows none by name."""

from collections.abc import Iterator

from torch import Tensor

from framework.layers.context import Batch
from framework.runner.arrangement import FlatStep
from framework.runner.graphs import Call
from framework.runner.sampling.pending import Pending
from partita_kernels.attention.interface import StepShape


class Hook:
    workspace_bytes = 0  # that it may need beyond what a step of text shows

    def before_forward(self, flat: FlatStep) -> None:
        """The step's inputs are on their way to the device."""

    def extend(self, batch: Batch, shape: StepShape) -> Batch:
        """Change what the layers get. A graph may hold this, so it depends on `shape` alone."""
        return batch

    def after_forward(self, flat: FlatStep) -> None: ...

    def drafts(self) -> dict[int, list[int]]:
        """As `Executor.drafts`, for the tokens that it wrote."""
        return {}

    def after_sample(self, flat: FlatStep, pending: Pending) -> None: ...

    def calls(self) -> Iterator[Call]:
        """All that it runs through `Graphs`, for start-up to compile and capture."""
        return iter(())

    def precompile(self) -> None:
        """Launch the kernels that neither the forward pass nor `calls` reach."""

    def forget(self) -> None:
        """The prefix cache is being emptied, or the weights change."""

    def load_weights(self) -> None: ...

    def weights(self) -> Iterator[Tensor]:
        """The large tensors that it holds, which a sleeping rank gives up."""
        return iter(())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weights())
