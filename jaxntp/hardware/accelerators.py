"""What is published about each accelerator, under the `device_kind` that JAX reports for it.

The TPUs' figures agree with JAX's `tpu_info`. The GPUs' are from NVIDIA's data sheets and white papers, for dense
matrices with sums in float32. Its headline figures assume sparse weights and are twice those here; a GeForce card's
also assume sums in float16, and are four times.
"""

from __future__ import annotations

from typing import NamedTuple


class Accelerator(NamedTuple):
    peak_flops: float
    """Dense operations a second of one JAX device, in bfloat16 or float16. Where it has both, they are as fast."""
    memory_gib: int
    """Nominal; the runtime keeps some for itself."""
    float32_flops: float | None = None
    """At the full precision that we ask for, so off the tensor cores. A TPU makes float32 from bfloat16 matmuls."""
    has_bfloat16: bool = True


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
    "TPU7x": Accelerator(1155e12, 96),  # each of a chip's two cores is a device
    "Tesla P100-PCIE-16GB": Accelerator(18.7e12, 16, 9.3e12, has_bfloat16=False),
    "Tesla V100-PCIE-16GB": Accelerator(112e12, 16, 14e12, has_bfloat16=False),
    "Tesla V100-PCIE-32GB": Accelerator(112e12, 32, 14e12, has_bfloat16=False),
    "Tesla V100-SXM2-16GB": Accelerator(125e12, 16, 15.7e12, has_bfloat16=False),
    "Tesla V100-SXM2-32GB": Accelerator(125e12, 32, 15.7e12, has_bfloat16=False),
    "Tesla T4": Accelerator(65e12, 16, 8.1e12, has_bfloat16=False),
    "NVIDIA A10": Accelerator(125e12, 24, 31.2e12),
    "NVIDIA A10G": Accelerator(70e12, 24, 35e12),
    "NVIDIA A40": Accelerator(149.7e12, 48, 37.4e12),
    "NVIDIA A100-PCIE-40GB": Accelerator(312e12, 40, 19.5e12),
    "NVIDIA A100-SXM4-40GB": Accelerator(312e12, 40, 19.5e12),
    "NVIDIA A100 80GB PCIe": Accelerator(312e12, 80, 19.5e12),
    "NVIDIA A100-SXM4-80GB": Accelerator(312e12, 80, 19.5e12),
    "NVIDIA L4": Accelerator(121e12, 24, 30.3e12),
    "NVIDIA L40": Accelerator(181e12, 48, 90.5e12),
    "NVIDIA L40S": Accelerator(362e12, 48, 91.6e12),
    "NVIDIA H100 PCIe": Accelerator(756e12, 80, 51.2e12),
    "NVIDIA H100 NVL": Accelerator(835e12, 94, 60e12),
    "NVIDIA H100 80GB HBM3": Accelerator(989e12, 80, 67e12),
    "NVIDIA H200 NVL": Accelerator(835e12, 141, 60e12),
    "NVIDIA H200": Accelerator(989e12, 141, 67e12),
    "NVIDIA GH200 480GB": Accelerator(989e12, 96, 67e12),
    "NVIDIA B200": Accelerator(2250e12, 180, 75e12),
    "NVIDIA GB200": Accelerator(2500e12, 186, 80e12),
    "NVIDIA RTX A6000": Accelerator(154.8e12, 48, 38.7e12),
    "NVIDIA GeForce RTX 3090": Accelerator(71e12, 24, 35.6e12),
    "NVIDIA GeForce RTX 4090": Accelerator(165.2e12, 24, 82.6e12),
    "NVIDIA GeForce RTX 5090": Accelerator(209.5e12, 32, 104.8e12),
}


def peak_flops(device_kind: str, dtype: str | None = None) -> float | None:
    """Dense operations a second of one device in `dtype`, or in its fastest type of 16 bits.

    None if the device is not in the table, or has no such type. A TPU has one peak for every type.
    """
    known = ACCELERATORS.get(device_kind)
    if known is None or (dtype == "bfloat16" and not known.has_bfloat16):
        return None
    return (known.float32_flops if dtype == "float32" else None) or known.peak_flops
