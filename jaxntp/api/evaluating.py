"""`evaluate`."""

from __future__ import annotations

import typing
from collections.abc import Iterable
from typing import Any, Literal

from jaxntp.api.calling import Sources, calling, sources, with_reader
from jaxntp.api.models import Model, loaded
from jaxntp.config import MeshConfig
from jaxntp.config.checks import require, require_whole
from jaxntp.config.data import Packing
from jaxntp.training.mesh import build_mesh, param_shardings
from jaxntp.training.scoring import held_out_documents, score_lengths

Products = Literal["float32", "bfloat16"]
_LARGEST = 2**20


def evaluate(
    model: Model,
    data: Sources = None,
    lengths: int | Iterable[int] | None = None,
    *,
    step: int | None = None,
    packing: Packing | None = None,
    dtype: Products | None = None,
    batch_size: int | None = None,
    fsdp: int = 1,
    progress: bool = False,
    **reader: Any,
) -> dict[str, Any]:
    """The loss on all of `data`, or on the test split of the model's run, at each row length.

    Gives `{results: [{length, loss, perplexity, bits_per_byte, tokens, ...}], documents, packing, step}`.
    `reader` takes `format`, `field`, `quoting`, `encoding`, `documents` and `skip_bad`, as in the config.
    """
    asked = list(lengths) if isinstance(lengths, Iterable) else [] if lengths is None else [lengths]
    for name, value in (("batch_size", batch_size), ("fsdp", fsdp), *(("A length", length) for length in asked)):
        require_whole(name, value, 1, _LARGEST)
    require(dtype in (None, *typing.get_args(Products)), f"dtype is {dtype!r}; it must be 'float32' or 'bfloat16'.")
    with calling(progress, "Lower --batch-size or --lengths, or raise --fsdp."):
        layout = MeshConfig(fsdp=fsdp)
        model = loaded(model, step, lambda shape: param_shardings(shape, build_mesh(layout, shape)))
        config = model.run_config()
        asked = list(dict.fromkeys(map(int, asked))) or [config.eval_len]
        model.config.check_length(max(asked))
        reading = with_reader(config.data, reader, packing=packing)
        documents = held_out_documents(model, sources(data), reading)
        mesh = build_mesh(layout, model.config)
        results = score_lengths(model, documents, asked, reading, mesh, dtype=dtype, batch_size=batch_size)
    return {"results": results, "documents": len(documents), "packing": reading.packing, "step": model.step}
