"""Which implementations a device could run, before any is tried."""

from __future__ import annotations

from typing import Any

from jaxntp.kernels import implementations
from jaxntp.kernels.forward_backward import Shape


def candidates(requested: str, shape: Shape, device: Any, *, max_logit: bool) -> tuple[list[str], dict[str, str]]:
    """The implementations that `requested` allows, best guess first, and why the device's others are left out.

    `max_logit` says that the largest logit is needed, which rules cuDNN out.
    """
    # Untimed, Triton comes before Mosaic, whose hand-placed barriers leave more to go wrong.
    ours = ["tpu"] if device.platform != "gpu" else ["triton", "mosaic"]
    if requested == "auto":
        allowed = [] if device.platform == "cpu" else ours
        allowed = [*allowed, *["cudnn"] * (device.platform == "gpu" and not max_logit), "blocked"]
    else:
        allowed = ours if requested == "pallas" else [requested]
    names, left_out = [], {}
    for name in allowed:
        back_end = implementations.back_end_of(name)
        if cause := _device_obstacle(back_end, device, shape) or implementations.obstacle(back_end, shape):
            left_out[name] = cause
        else:
            names += implementations.kernels_for(name, shape) if name in implementations.BACK_ENDS else [name]
    return names, left_out


def lost_kernel(names: list[str], left_out: dict[str, str], device: Any) -> str | None:
    """The cause and the remedy, if a GPU has no kernel of ours only because of JAX's version."""
    if device.platform != "gpu" or set(names) & set(implementations.KERNELS) or "triton" not in left_out:
        return None
    if left_out["triton"] != implementations.absence("triton"):
        return None
    return (
        f"{device.device_kind} is left without a fused attention kernel of ours, because {left_out['triton']}. "
        "Install JAX as 'jax[cuda13]<0.12.2', or 'jax[cuda12]<0.12.2'."
    )


def nvidia_generation(device: Any) -> int | None:
    """The major compute capability: 8 for Ampere, 9 for Hopper. NVIDIA's read "9.0", and AMD's "gfx942"."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else None


def _device_obstacle(name: str, device: Any, shape: Shape) -> str | None:
    kind, generation = device.device_kind, nvidia_generation(device) or 0
    if name == "mosaic" and generation != 9:
        return f"the Mosaic kernel needs a Hopper GPU such as the H100, not {kind}"
    if name in ("triton", "cudnn") and generation < 8 and (name, device.platform) != ("triton", "cpu"):
        return f"the kernel needs an NVIDIA GPU of compute capability 8.0 or more, not {kind}"
    if name == "tpu" and (device.platform == "gpu" or kind in ("TPU v2", "TPU v3")):
        return f"the kernel needs TPU v4 or later, not {kind}"
    if name == "tpu" and device.platform == "tpu" and shape.dtype == "float16":
        return "the TPU kernel does not take float16"
    return None
