"""What is published about each accelerator, under the `device_kind` that JAX reports for it.

The figures agree with JAX's `tpu_info`, and with the vendors' data sheets as torchtitan and Levanter quote them.
NVIDIA's headline figures assume sparse weights and are twice those here.
"""

from __future__ import annotations

from typing import NamedTuple


class Accelerator(NamedTuple):
    peak_flops: float
    """Dense bfloat16 operations a second, of one JAX device."""
    memory_gib: int
    """Nominal; the runtime keeps some for itself."""


H100_BANDWIDTH = 3_352_320_000_000
"""Bytes a second between an H100 SXM and its memory."""

_V5E, _V5P, _V6E = Accelerator(197e12, 16), Accelerator(459e12, 96), Accelerator(918e12, 32)

# Whole names only: cards that share a prefix differ (the H100s), and a MIG slice has a fraction of its card's peak.
ACCELERATORS = {
    "TPU v4": Accelerator(275e12, 32),
    "TPU v5 lite": _V5E,
    "TPU v5e": _V5E,
    "TPU v5": _V5P,
    "TPU v5p": _V5P,
    "TPU v6 lite": _V6E,
    "TPU v6e": _V6E,
    "NVIDIA A100-PCIE-40GB": Accelerator(312e12, 40),
    "NVIDIA A100-SXM4-40GB": Accelerator(312e12, 40),
    "NVIDIA A100 80GB PCIe": Accelerator(312e12, 80),
    "NVIDIA A100-SXM4-80GB": Accelerator(312e12, 80),
    "NVIDIA H100 PCIe": Accelerator(756e12, 80),
    "NVIDIA H100 NVL": Accelerator(835e12, 94),
    "NVIDIA H100 80GB HBM3": Accelerator(989e12, 80),
    "NVIDIA H200": Accelerator(989e12, 141),
    "NVIDIA L4": Accelerator(121e12, 24),
    "NVIDIA L40S": Accelerator(362e12, 48),
}


def peak_flops(device_kind: str) -> float | None:
    """Dense bfloat16 operations a second of one device, or None if it is not in the table."""
    known = ACCELERATORS.get(device_kind)
    return None if known is None else known.peak_flops
