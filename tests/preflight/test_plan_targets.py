import math

import pytest
from jax._src.pallas.mosaic import tpu_info

from jaxntp.errors import UserError
from jaxntp.hardware.accelerators import peak_flops
from jaxntp.preflight.plan_targets import find_target, has_compiler


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("v4-32", 16),
        ("v5p-8", 4),
        ("v5p-4096", 2048),
        ("v5e-256", 256),
        ("V5litepod-16", 16),
        ("v6e-1", 1),
        ("h100-32", 32),
    ],
)
def test_v4_and_v5p_names_count_cores_and_the_others_devices(name, devices):
    target = find_target(name)
    assert target.devices == devices == math.prod(map(int, target.shape.split("x")))


@pytest.mark.parametrize(
    ("name", "hint"), [("v5e-100", "64, 128, 256"), ("v4-4", "one of 8, 16"), ("v5e", "1, 4, 8"), ("a100-8", "h100")]
)
def test_an_unknown_target_is_refused_with_the_choices(name, hint):
    with pytest.raises(UserError, match=hint):
        find_target(name)


@pytest.mark.parametrize(
    ("name", "libtpu_says"),
    [("v4-8", 33014413312), ("v5e-4", 16909336064), ("v5p-8", 102786660352), ("v6e-4", 33546039296)],
)
def test_a_tpus_memory_is_libtpus_and_its_peak_is_jaxs(name, libtpu_says):
    target = find_target(name)
    assert target.memory == pytest.approx(libtpu_says, abs=2**22)
    chip = tpu_info.chip_version_from_device_kind(target.device_kind)
    core = tpu_info.get_tpu_info_for_chip(chip, 1)
    expected = core.bf16_ops_per_second * chip.num_physical_tensor_cores_per_chip
    assert peak_flops(target.device_kind) == pytest.approx(expected, rel=0.005)


def test_the_peak_follows_the_whole_device_kind():
    assert peak_flops("NVIDIA H100 PCIe") < peak_flops("NVIDIA H100 80GB HBM3")
    assert peak_flops("cpu") is peak_flops("NVIDIA A100-SXM4-40GB MIG 1g.5gb") is None


def test_a_compiler_is_found_by_its_packages_name(tmp_path, monkeypatch):
    (tmp_path / "jax_cuda13_pjrt-1.0.dist-info").mkdir()
    (tmp_path / "jax_cuda13_pjrt-1.0.dist-info/METADATA").write_text("Name: jax-cuda13-pjrt\n")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert has_compiler(find_target("h100-8")) and not has_compiler(find_target("v5e-8"))


@pytest.mark.parametrize(
    ("kind", "multiprocessors", "gigahertz", "half", "single"),
    [
        ("Tesla V100-SXM2-16GB", 80, 1.53, 512, 64),
        ("Tesla T4", 40, 1.59, 512, 64),
        ("NVIDIA A100-SXM4-80GB", 108, 1.41, 1024, 64),
        ("NVIDIA A10", 72, 1.695, 512, 128),
        ("NVIDIA L4", 58, 2.04, 512, 128),
        ("NVIDIA GeForce RTX 3090", 82, 1.695, 256, 128),
        ("NVIDIA GeForce RTX 4090", 128, 2.52, 256, 128),
        ("NVIDIA GeForce RTX 5090", 170, 2.407, 256, 128),
    ],
)
def test_a_cards_peaks_are_its_dense_multiply_adds_a_cycle_times_its_clock(
    kind, multiprocessors, gigahertz, half, single
):
    for dtype, per_cycle in (("float16", half), ("float32", single)):
        assert peak_flops(kind, dtype) == pytest.approx(2 * per_cycle * multiprocessors * gigahertz * 1e9, rel=0.01)


def test_the_peak_follows_the_type_and_leaves_sparsity_out():
    assert peak_flops("Tesla T4", "bfloat16") is None and peak_flops("Tesla T4") == peak_flops("Tesla T4", "float16")
    assert peak_flops("NVIDIA B200", "bfloat16") == 36e15 / 8 / 2  # an HGX board of eight has 36 PFLOPS, sparse
    core = tpu_info.get_tpu_info_for_chip(tpu_info.chip_version_from_device_kind("TPU7x"), 1)
    assert peak_flops("TPU7x", "float32") == core.bf16_ops_per_second
