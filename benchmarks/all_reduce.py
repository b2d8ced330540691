"""What our all-reduce costs on one GPU, with no peer to wait for and no link to cross.

    python benchmarks/all_reduce.py [--width 7168] [--partials 2] [--encoding int8]

One rank writes every rank's rows into its own inbox, so it stores, reads and adds as much as it
would among them. Beside it are the boundary of a lone rank, and the two kernels around NCCL's.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]

from framework.parallel.all_reduce import microseconds  # noqa: E402
from partita_kernels.all_reduce.fused import FusedAllReduce, inbox_shape  # noqa: E402
from partita_kernels.launch import load_kernels, precompiling  # noqa: E402
from partita_kernels.norm.fused import add_norm, sum_partials  # noqa: E402

TOKENS, RANKS, CALLS = (1, 16, 64), (2, 8), 200


def alone(ranks: int, width: int) -> FusedAllReduce:
    """Rank 0, whose row for peer r lands where r's row for it would."""
    inbox = torch.empty(inbox_shape(ranks, max(TOKENS), width), dtype=torch.bfloat16)
    peers = [inbox.view(-1)[rank * inbox.stride(1) :] for rank in range(1, ranks)]
    return FusedAllReduce.over([inbox, *peers], 0, seconds=1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=7168)
    parser.add_argument("--partials", type=int, default=2)
    parser.add_argument("--encoding", default="int8")
    args = parser.parse_args()
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())

    def around_nccl(partials: torch.Tensor, *rest: object, **how: object) -> None:
        add_norm(sum_partials(partials, torch.bfloat16)[:, None], *rest, **how)

    ends = {f"{ranks} ranks": alone(ranks, args.width) for ranks in RANKS}
    ways = {"one rank": add_norm, "around NCCL": around_nccl}
    ways |= {name: end.add_norm for name, end in ends.items()}
    weight, calls = torch.ones(args.width, dtype=torch.bfloat16), {}
    for tokens in TOKENS:
        partials = torch.randn(tokens, args.partials, args.width, dtype=torch.bfloat16)
        inputs = partials, torch.zeros(tokens, args.width, dtype=torch.bfloat16), weight, 1e-6
        calls[tokens] = [partial(way, *inputs, encoding=args.encoding) for way in ways.values()]
    with precompiling() as kernels:
        for call in (call for row in calls.values() for call in row):
            call()
    load_kernels(kernels)
    print(f"Microseconds a boundary, in a graph, on the {torch.cuda.get_device_name()}")
    print("tokens", *ways, sep=" | ")
    for tokens, row in calls.items():
        print(tokens, *(f"{microseconds(call, True, CALLS):.2f}" for call in row), sep=" | ")
    if any(end.timed_out() for end in ends.values()):
        sys.exit("a wait ran out, so these figures mean nothing")


if __name__ == "__main__":
    main()
