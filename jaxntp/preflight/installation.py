"""What is installed, and why JAX might not use a GPU that is there. This module must not import JAX."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

import jaxntp

_PACKAGES = re.compile(r"jax|jaxlib|flax|optax|orbax-checkpoint|numpy|libtpu|jax-cuda\d+-plugin|nvidia-cudnn-cu\d+")
_LEAST_DRIVER = {12: 525, 13: 580}
_LEAST_CAPABILITY_FOR_13 = 7.5


class Gpu(NamedTuple):
    name: str
    driver: int
    capability: float
    """0 if the driver is too old to tell."""


def versions() -> dict[str, str]:
    installed = {(each.name or "").replace("_", "-"): each for each in importlib.metadata.distributions()}
    found = {name: importlib.metadata.version(name) for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    return {"jaxntp": jaxntp.__version__, "python": platform.python_version()} | found


def nvidia_gpus() -> list[Gpu] | str:
    """As the driver lists them, or what its tool said if that is installed and fails."""
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20)
        except OSError:
            return []
        except subprocess.TimeoutExpired:
            return "no answer in 20 seconds"
        if answer.returncode == 0:
            rows = re.findall(r"^(.+?), (\d+)[\d.]*(?:, (\d+\.\d+))?", answer.stdout, re.MULTILINE)
            return [Gpu(name, int(driver), float(capability or 0)) for name, driver, capability in rows]
    return " ".join((answer.stdout + answer.stderr).split())[:200]


def unused_gpu(installed: Mapping[str, str]) -> str | None:
    """For when JAX has no GPU: the cause and the remedy, if this machine has one."""
    gpus = nvidia_gpus()
    if isinstance(gpus, str):
        return f"nvidia-smi is installed but fails ({gpus}). If there is a GPU, reinstall its driver and restart."
    return (
        f"This machine has a GPU ({gpus[0].name}), but JAX is not using it. {_remedy(gpus, installed)}"
        if gpus
        else None
    )


def _remedy(gpus: list[Gpu], installed: Mapping[str, str]) -> str:
    driver, capability = gpus[0].driver, min(gpu.capability for gpu in gpus)
    newest = 13 if driver >= _LEAST_DRIVER[13] and capability >= _LEAST_CAPABILITY_FOR_13 else 12
    plugins = {cuda: installed[name] for cuda in _LEAST_DRIVER if (name := f"jax-cuda{cuda}-plugin") in installed}
    if driver < _LEAST_DRIVER[12]:
        return f"Its driver is version {driver}. Install version {_LEAST_DRIVER[12]} or later."
    if not plugins:
        return f"JAX's CUDA plugin is not installed. Run: pip install 'jax[cuda{newest}]'"
    if 13 in plugins and (newest == 12 or 12 in plugins):
        cause = "Plugins for CUDA 12 and 13 clash" if 12 in plugins else "The GPU or its driver is too old for CUDA 13"
        return f"{cause}. Run: pip uninstall jax-cuda13-plugin jax-cuda13-pjrt && pip install 'jax[cuda12]'"
    ((cuda, version),) = plugins.items()
    if version != installed["jaxlib"]:
        return (
            f"The CUDA plugin is version {version} and jaxlib {installed['jaxlib']}. "
            f"Run: pip install --upgrade 'jax[cuda{cuda}]'"
        )
    if not {"cuda", "gpu", ""} & set(os.environ.get("JAX_PLATFORMS", "").split(",")):
        return f"JAX_PLATFORMS is {os.environ['JAX_PLATFORMS']}. Unset it."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it or, under Slurm, ask for a GPU."
    if os.environ.get("LD_LIBRARY_PATH"):
        return "LD_LIBRARY_PATH may put other CUDA libraries before those that pip installed. Try without it."
    return "To see what stops the plugin, run: JAX_PLATFORMS=cuda python -c 'import jax; jax.devices()'"
