"""Tiles that segments hide are never touched, and those that hide nothing get no mask."""

import jax
import numpy as np
import pytest

from jaxntp.kernels import tile_schedule


def random_rows(rising):
    """Documents of a few tokens to half a row, some of them padding."""
    random = np.random.default_rng(rising)
    ids = (random.random((200, 64)) < random.choice([0.02, 0.1, 0.5], (200, 1))).cumsum(1) + 1
    if rising:
        return np.where(np.arange(64) < random.integers(90, size=(200, 1)), ids, 0).astype(np.int32)
    limits = np.iinfo(np.int32)
    return np.take_along_axis(random.choice([0, 1, 2, -3, limits.min, limits.max], (200, 66)), ids, 1).astype(np.int32)


@pytest.mark.parametrize("rising", [True, False])
@pytest.mark.parametrize(("held", "step"), [(4, 4), (8, 4), (4, 8)])
@pytest.mark.parametrize("survey", [tile_schedule.over_keys, tile_schedule.over_queries])
def test_a_walk_agrees_with_the_whole_mask(survey, held, step, rising):
    ids = random_rows(rising)
    visible = np.tri(64, dtype=bool) & (ids[:, :, None] == ids[:, None]) & (ids[:, None] != 0)
    found = jax.device_get(survey(ids, held, step))
    diagonals = max(1, held // step)
    distances = np.asarray(jax.tree.map(lambda x: x[..., None], found).distance(np.arange(16), diagonals))
    for row, block in np.ndindex(found.tiles.shape):
        strip = (visible if survey is tile_schedule.over_keys else visible.mT)[row, block * held : (block + 1) * held]
        by_tile = strip.reshape(held, -1, step).swapaxes(0, 1)
        away = survey is tile_schedule.over_queries
        by_distance = by_tile[block * held // step :] if away else by_tile[((block + 1) * held - 1) // step :: -1]
        count, masked = found.tiles[row, block], found.masked[row, block]
        order = distances[row, block, :count]
        assert sorted(order) == list(range(count)) and count <= len(by_distance)
        assert not by_distance[count:].any() and by_distance[order[masked:]].all()
        if rising:
            assert count == 0 or by_distance[count - 1].any()
            if not away or by_distance[:diagonals].any():
                assert not any(by_distance[distance].all() for distance in order[:masked] if distance >= diagonals)


@pytest.mark.parametrize("name", ["blocked", "tpu:128", "triton"])
def test_nan_in_one_document_reaches_no_tile_of_another(problem, implementation, name):
    """A masked tile would multiply the NaN by 0, which is NaN. The second document starts on a tile's edge."""
    case = problem(768, batch=1, heads=1, kv_heads=1)._replace(segment_ids=np.repeat([[1, 2, 2]], 256, axis=1))
    first = np.arange(768)[:, None, None] < 256
    for poisoned in (first, ~first):
        spoiled = {part: np.where(poisoned, np.nan, getattr(case, part)) for part in ("q", "k", "v", "d_out")}
        found = case._replace(**spoiled).solve(implementation(name))
        found, expected = (
            [x if index == 1 else np.where(poisoned, 0, x) for index, x in enumerate(parts)]
            for parts in (found, case.exact())
        )
        assert np.isnan(found[1])
        found[1] = expected[1] = np.float32(0)
        case.assert_close(found, expected)
