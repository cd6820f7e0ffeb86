"""`evaluate`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Literal

from jaxntp.api.arguments import SIZE, Model, Reader, Sources, Step, sources, user_facing, with_reader
from jaxntp.api.models import loaded
from jaxntp.config import MeshConfig
from jaxntp.config.checks import Declared, require
from jaxntp.config.data import Packing
from jaxntp.options import public
from jaxntp.result import Result


class LengthScore(Result):
    """A model's loss at one window length."""

    length: int
    """Tokens in a window."""
    stride: int
    """Tokens from the start of one window to the start of the next."""
    loss: float
    """Nats per predicted token."""
    perplexity: float | None
    """exp(loss), or None if no float can hold that."""
    bits_per_byte: float | None
    """The loss on the text, without end tokens, per UTF-8 byte. None if the text's size is unknown."""
    tokens: int
    """How many tokens were predicted."""
    bytes: int | None
    """The size of the scored text in UTF-8."""
    dtype: str
    """The precision of the matmuls."""
    cut: str
    """A sentence that says how the text was cut into windows."""
    leak: str | None
    """If your own module sees what it must not, such as later tokens, a sentence that says so."""


class Evaluation(Result):
    """What `evaluate` measured."""

    results: list[LengthScore]
    """One for each window length."""
    documents: int
    """How many documents, or streams, were scored."""
    left_out: int
    """How many documents were not scored because the model's run has seen them."""
    may_be_seen: str | None
    """If the run cannot tell whether it has seen the scored text, the reason."""
    streams: bool
    """Whether each file was scored as one stream, not by document."""
    packing: Packing
    """`truncate` if only the start of each document was scored."""
    step: int | None
    """The checkpoint that was scored."""


@public
def evaluate(
    model: Model,
    data: Sources = None,
    lengths: int | Iterable[int] | None = None,
    *,
    stride: Annotated[int | None, SIZE] = None,
    step: Step = None,
    packing: Packing | None = None,
    keep_seen: bool = False,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    batch_size: Annotated[int | None, SIZE] = None,
    fsdp: Annotated[int, SIZE] = 1,
    progress: bool = False,
    **reader: Reader,
) -> Evaluation:
    """Measure a model's loss, perplexity and bits per byte on text, at each window length.

    A plain text file is one stream, as in transformers' recipe for perplexity, unless `documents` is given. Other text
    is scored by document. Text that the model's run has seen is left out.

    Args:
        model: A run folder, a Hugging Face folder or a hub id.
        data: The text to score. By default, and of the run's own corpus, the test split is scored.
        lengths: The window lengths. By default, the model's whole context.
        stride: Start a window every this many tokens. By default, windows do not overlap.
        step: The run's checkpoint to use. By default, the newest.
        packing: `truncate` scores only the start of each document.
        keep_seen: Also score text that the run was trained on.
        dtype: The precision of the matmuls. By default, as `model.dtype` says.
        batch_size: Windows to score at once. It changes the memory used, not the result.
        fsdp: Split the weights over this many devices.
        progress: Show progress on stderr.
        **reader: How files are read: `format`, `field`, `encoding`, `documents`, `skip_bad` and `quoting`, as in the
            config's `data` section.

    Returns:
        The scores at each length, and which text they are for.
    """
    asked = list(lengths) if isinstance(lengths, Iterable) else [] if lengths is None else [lengths]
    for length in asked:
        Declared.of(Annotated[int, SIZE]).check("A length", length)
    with user_facing(progress, "Lower --batch-size or --lengths, or raise --fsdp."):
        from jaxntp.hardware.mesh import build_mesh, param_shardings
        from jaxntp.scoring.perplexity import score_lengths, text_to_score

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
        mesh = build_mesh(layout, model.network)
        results = score_lengths(model, text, asked, mesh, stride=stride, dtype=dtype, batch_size=batch_size)
    return Evaluation(
        results=[LengthScore(**each) for each in results],
        documents=len(text.documents),
        left_out=text.left_out,
        may_be_seen=text.may_be_seen,
        streams=text.streams,
        packing=text.packing,
        step=model.step,
    )
