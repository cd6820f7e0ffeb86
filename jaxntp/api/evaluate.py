"""`evaluate`."""

from __future__ import annotations

import typing
from collections.abc import Iterable
from typing import Any, Literal

from jaxntp.api.arguments import Sources, calling, sources, with_reader
from jaxntp.api.models import Model, loaded
from jaxntp.config import MeshConfig
from jaxntp.config.checks import require, require_whole
from jaxntp.config.data import Packing
from jaxntp.hardware.mesh import build_mesh, param_shardings
from jaxntp.scoring.perplexity import score_lengths, text_to_score

Products = Literal["float32", "bfloat16", "float16"]
_LARGEST = 2**20


def evaluate(
    model: Model,
    data: Sources = None,
    lengths: int | Iterable[int] | None = None,
    *,
    stride: int | None = None,
    step: int | None = None,
    packing: Packing | None = None,
    keep_seen: bool = False,
    dtype: Products | None = None,
    batch_size: int | None = None,
    fsdp: int = 1,
    progress: bool = False,
    **reader: Any,
) -> dict[str, Any]:
    """The loss on all of `data`, or on the test split of the model's run, at each window length.

    A plain text file is one stream, as in transformers' recipe for perplexity; other text is scored by document.
    `lengths` defaults to the model's whole context, and a window starts every `stride` tokens, by default its length.
    What the model's run has seen is left out, unless `keep_seen`; if it cannot tell, `may_be_seen` says why.
    Gives `{results: [{length, loss, perplexity, bits_per_byte, tokens, cut, ...}], documents, left_out, ...}`, where
    `cut` says in words how the text was cut. `reader` takes `format`, `field`, `quoting`, `encoding`, `documents` and
    `skip_bad`, as in the config; with `documents`, a text file too is scored by document.
    """
    asked = list(lengths) if isinstance(lengths, Iterable) else [] if lengths is None else [lengths]
    for name, value in (("batch_size", batch_size), ("fsdp", fsdp), ("stride", stride)):
        require_whole(name, value, 1, _LARGEST)
    for length in asked:
        require_whole("A length", length, 1, _LARGEST)
    require(
        dtype in (None, *typing.get_args(Products)), f"dtype is {dtype!r}; it must be float32, bfloat16 or float16."
    )
    with calling(progress, "Lower --batch-size or --lengths, or raise --fsdp."):
        layout = MeshConfig(fsdp=fsdp)
        model = loaded(model, step, lambda shape: param_shardings(shape, build_mesh(layout, shape)))
        config = model.run_config()
        asked = list(dict.fromkeys(map(int, asked)))
        model.config.check_length(max(asked, default=1))
        reading = with_reader(config.data, reader, packing=packing)
        may_stream = reader.get("documents") in (None, "auto") and packing != "truncate"
        text = text_to_score(model, sources(data), reading, may_stream=may_stream, keep_seen=keep_seen)
        asked = asked or [config.eval_len if model.run and not text.streams else model.context]
        require(
            stride is None or (stride <= min(asked) and text.packing == "pack"),
            f"A stride of {stride} would skip text. It needs --packing pack, and windows at least as long, "
            f"where the shortest has {min(asked):,} tokens.",
        )
        mesh = build_mesh(layout, model.config)
        results = score_lengths(model, text, asked, mesh, stride=stride, dtype=dtype, batch_size=batch_size)
    counts = {"documents": len(text.documents), "left_out": text.left_out, "may_be_seen": text.may_be_seen}
    return {"results": results, **counts, "streams": text.streams, "packing": text.packing, "step": model.step}
