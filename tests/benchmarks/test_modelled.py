"""The bytes of small programs, worked out by hand. A float32 matrix of 64 x 64 is `M` bytes."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

from benchmarks.hlo_costs import Operation, operations
from benchmarks.modelled import breakdown
from jaxntp.hardware.accelerators import H100_BANDWIDTH

M = 64 * 64 * 4
MATRIX, STACK = jax.ShapeDtypeStruct((64, 64), jnp.float32), jax.ShapeDtypeStruct((10, 64, 64), jnp.float32)
INDEX = jax.ShapeDtypeStruct((), jnp.int32)

# In the forms that only the GPU's compiler prints.
ON_A_GPU = """HloModule step

%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %add = f32[] add(%a, %b)
}

%two_parts (p: f32[10,64]) -> (bf16[1,64], bf16[2,64]) {
  %p = f32[10,64]{1,0} parameter(0)
  %narrow = bf16[10,64]{1,0} convert(%p)
  %first = bf16[1,64]{1,0} slice(%narrow), slice={[0:1], [0:64]}
  %second = bf16[2,64]{1,0} slice(%narrow), slice={[4:6], [0:64]}
  ROOT %both = (bf16[1,64]{1,0}, bf16[2,64]{1,0}) tuple(%first, %second)
}

ENTRY %main (x: bf16[8,32], y: f32[10,64]) -> f32[10,64] {
  %x = bf16[8,32]{1,0} parameter(0)
  %y = f32[10,64]{1,0} parameter(1)
  %g = ((bf16[8,32]{1,0}), bf16[32,32]{1,0}) all-gather-start(%x), dimensions={0}, metadata={op_name="f/loss/gather"}
  %w = bf16[32,32]{1,0} all-gather-done(%g)
  %m = (f32[8,32]{1,0}, s8[4194304]{0}) custom-call(%x, %w), custom_call_target="__cublas$gemm", \
backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]}}
  %k = (bf16[8,32]{1,0}, /*index=1*/f32[8]{0}) custom-call(%x, %w), custom_call_target="mosaic_gpu_v2"
  %f = ((f32[10,64]{1,0}), (bf16[1,64]{1,0}, bf16[2,64]{1,0}), u32[]) fusion-start(%y), kind=kLoop, calls=%two_parts
  %d = (bf16[1,64]{1,0}, bf16[2,64]{1,0}) fusion-done(%f)
  %r = f32[10,64]{1,0} all-reduce-start(%y), to_apply=%sum
  ROOT %s = f32[10,64]{1,0} all-reduce-done(%r)
}
"""


def compiled(function, *shapes, **options):
    return operations(jax.jit(function, **options).lower(*shapes).compile().as_text())


def total(found, figure):
    return sum(each.times * getattr(each, figure) for each in found)


@pytest.mark.parametrize(
    ("function", "shapes", "traffic"),
    [
        (lambda x, y: jnp.exp(x) * y + x, (MATRIX, MATRIX), 3 * M),
        (lambda x: x.astype(jnp.bfloat16), (MATRIX,), 1.5 * M),
        (lambda stack: stack[2] + stack[7], (STACK,), 3 * M),
        (lambda stack, index: 2 * stack[index], (STACK, INDEX), 2 * M + 4),
        (lambda stack, ids: stack[ids], (STACK, INDEX.update(shape=(3,))), 6 * M + 12),
    ],
)
def test_an_operation_reads_what_it_needs_once_and_writes_its_result(function, shapes, traffic):
    assert total(compiled(function, *shapes), "traffic") == traffic


def test_an_update_in_place_costs_the_slice_and_without_donation_a_copy_as_well():
    def update(stack, x, index):
        return jax.lax.dynamic_update_index_in_dim(stack, 2 * x, index, 0)

    assert total(compiled(update, STACK, MATRIX, INDEX, donate_argnums=0), "traffic") == 2 * M + 4
    assert total(compiled(update, STACK, MATRIX, INDEX), "traffic") == 22 * M + 4


def test_a_product_in_nested_loops_counts_once_for_each_trip():
    def repeated(x, y):
        return jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.fori_loop(0, 5, lambda _, x: x @ y, x), x)

    (product,) = (each for each in compiled(repeated, MATRIX, MATRIX) if each.kind == "product")
    assert (product.times, product.traffic, product.flops) == (15, 3 * M, 2 * 64**3)


def test_a_loop_of_unknown_length_is_refused():
    with pytest.raises(ValueError, match="how often"):
        compiled(lambda x, count: jax.lax.fori_loop(0, count, lambda _, x: x @ x, x), MATRIX, INDEX)


def test_a_collective_counts_its_whole_array():
    def there_and_back(x):
        return jax.lax.psum_scatter(jnp.sin(jax.lax.all_gather(x, "d", tiled=True)), "d", tiled=True)

    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    found = compiled(jax.shard_map(there_and_back, mesh=mesh, in_specs=P("d"), out_specs=P("d")), MATRIX)
    assert [each.communicated for each in found if each.kind == "collective"] == [M, M]


def test_asynchronous_pairs_count_once_and_a_librarys_scratch_space_not_at_all():
    assert operations(ON_A_GPU) == [
        Operation("f/loss/gather", "collective", 1, 512 + 2048, 0, 2048),
        Operation("", "product", 1, 512 + 2048 + 1024, 2 * 8 * 32 * 32, 0),
        Operation("", "kernel", 1, 512 + 2048 + 512 + 32, 0, 0),
        Operation("", "elementwise", 1, 3 * 64 * (4 + 2), 0, 0),
        Operation("", "collective", 1, 2 * 2560, 0, 2560),
    ]


def test_time_is_the_longer_of_arithmetic_and_traffic_and_a_recomputed_kernel_adds_its_flops():
    second = H100_BANDWIDTH
    found = [
        Operation("f/loss/dot", "product", 2, second, 300, 0),
        Operation("f/loss/sum", "collective", 3, second, 0, 7),
        Operation("f/lossless", "product", 1, 5 * second, 100, 0),
        Operation("f/forward", "kernel", 2, 10, 0, 0),
        Operation("f/backward", "kernel", 2, 30, 0, 0),
        Operation("f/rematted_computation/forward", "kernel", 2, 10, 0, 0),
    ]
    parts = breakdown(found, attention_flops=800, peak=100)
    seconds = {name: part["modelled_seconds"] for name, part in parts.items()}
    assert seconds == {"loss": 2 * 3 + 3, "layers' products": 5, "attention kernels": 10}
    assert (parts["loss"]["communicated_bytes"], parts["loss"]["launches"]) == (21, 5)
