"""Time Qwen3-8B's MLP in each format, against bfloat16: the speed table of docs/quantization.md.

    python benchmarks/formats.py [OVERRIDE ...]

Each figure is the norm, the activations' quantising and both GEMMs, in a CUDA graph over the MLPs
of four layers, so that no weights stay in the L2 cache.
"""

import statistics
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from quantization_accuracy import ROWS, print_row

from framework.config.compose import compose
from framework.factory.model import build_model
from framework.layers.mlp.layer import MlpLayer
from framework.parallel.group import Group
from framework.planner.planning import make_plan
from framework.weights.loader import load, open_source
from partita_kernels.launch import precompiling

TOKENS, LAYERS, REPEATS = (1, 32, 256, 8192), 4, 7
MODEL = (
    "model=qwen3_8b",
    "model.weights=random",
    f"model.config_overrides={{num_hidden_layers:{LAYERS},vocab_size:1024}}",
    "model.max_len=8192",
    "cache.pool_tokens=8192",
)


class Mlps:
    def __init__(self, overrides: list[str], device: torch.device) -> None:
        plan = make_plan(compose([*MODEL, *overrides]))
        model = build_model(plan, device, Group())
        self._layers = [each for each in model.branches if isinstance(each, MlpLayer)]
        self._ops, self._graphs = model.context.ops, []
        self._x = torch.randn(max(TOKENS), 1, model.architecture.hidden).to(device, torch.bfloat16)
        load(self._layers, open_source(plan, model.architecture, device), device, quiet=True)

    def run(self, tokens: int) -> None:
        partials, batch = self._x[:tokens], SimpleNamespace(segments=None)
        for layer in self._layers:
            wanted = {"encoding": layer.encoding, "keep_plain": layer.keep_plain}
            x = self._ops.norm.add_norm(partials, None, self._x[-1, 0], 1e-6, **wanted)
            partials = layer(x, batch)

    def capture(self) -> None:
        torch.cuda.synchronize()
        with precompiling():
            for tokens in TOKENS:
                self.run(tokens)
        for tokens in TOKENS:
            self.run(tokens)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.run(tokens)
            self._graphs.append(graph)

    def microseconds(self) -> list[float]:
        found = []
        for graph in self._graphs:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
            for event in events:
                graph.replay()
                event.record()
            torch.cuda.synchronize()
            times = map(torch.cuda.Event.elapsed_time, events, events[1:])
            found.append(statistics.median(times) * 1e3 / LAYERS)
        return found


def main(*overrides: str) -> None:
    print_row("Config", *(f"{tokens:,}" for tokens in TOKENS))
    print_row(*["---"] * (1 + len(TOKENS)))
    plain: list[float] = []
    for row in ("quant=none", *(row for row in ROWS if row.startswith("quant="))):
        mlps = Mlps([*overrides, *row.split()], torch.device("cuda", 0))
        mlps.capture()
        times = mlps.microseconds()
        plain = plain or times
        cells = (f"{own:,.0f} ({usual / own:.2f})" for own, usual in zip(times, plain, strict=True))
        print_row(f"`{row}`", *cells)


if __name__ == "__main__":
    main(*sys.argv[1:])
