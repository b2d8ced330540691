"""Attention on FlashInfer's kernels. Graphs hold steps of decodes; mixed steps run eagerly."""

from kernels.attention.flashinfer.grouped import Grouped
from kernels.attention.flashinfer.latent import Latent
from kernels.attention.interface import AttentionBackend, Geometry


def Backend(geometry: Geometry) -> AttentionBackend:
    return Latent(geometry) if geometry.latent else Grouped(geometry)
