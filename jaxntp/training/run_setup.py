"""Open a run: check everything, take its folder, and start or resume it. Every host calls."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
from etils import epath
from jax.sharding import Mesh

from jaxntp import data, hosts
from jaxntp.batch import Batch
from jaxntp.config import Config
from jaxntp.config.checks import require
from jaxntp.errors import UserError
from jaxntp.hardware.attention import training_execution, write_record
from jaxntp.hardware.memory import check_batch, choose_microbatch, require_room, uses_float16
from jaxntp.hardware.mesh import build_mesh, host_rows, param_shardings, place_batch
from jaxntp.model.changes import Change
from jaxntp.model.coverage import Proof, require_covered
from jaxntp.model.execution import Execution
from jaxntp.runs import checkpoints
from jaxntp.runs.dashboard import Dashboard
from jaxntp.runs.folder import RunFolder
from jaxntp.runs.language_model import LanguageModel
from jaxntp.runs.loading import load_sharded
from jaxntp.runs.lock import sole_writer
from jaxntp.runs.metrics import MetricsLog
from jaxntp.training import run_inputs
from jaxntp.training.lengthening import rewind
from jaxntp.training.loss_scaling import initial_loss_scale
from jaxntp.training.optimizer import ChangeState, Optimizer
from jaxntp.training.optimizer_record import describe_optimizer, require_same_optimizer, write_optimizer
from jaxntp.training.run_inputs import Inputs
from jaxntp.training.step import TrainState, abstract_state, init_state, make_step
from jaxntp.training.tracking import Metrics

_log = logging.getLogger(__name__)
_PLACES = ("data.train", "data.test", "data.tokenizer", "data.mixture", "data.validation", "train.init_from")


class OpenRun(NamedTuple):
    """All that the loop needs."""

    folder: RunFolder
    inputs: Inputs
    mixture: data.Mixture
    validation: data.Validation
    execution: Execution
    microbatch: int
    state: TrainState
    step: Callable[[TrainState, Batch], tuple[TrainState, Metrics]]
    batch_at: Callable[[int], Batch]
    log: MetricsLog | None
    """On the first host."""
    save: Callable[[TrainState], None]
    wait: Callable[[], None]
    """For the last save."""


@contextlib.contextmanager
def opened(
    config: Config, out: epath.PathLike, documents: Iterable[str] | None = None, optimizer: Optimizer = None
) -> Iterator[OpenRun]:
    """Hold the run in `out`, at its newest checkpoint if it has one. A start that is refused leaves nothing behind."""
    run = RunFolder.at(out)
    adam = optimizer is None and config.train.optimizer == "adamw" and not config.train.freezes_base
    hosts.together(lambda: require_room(config, adam=adam))
    hosts.on_first(run.require_ours)
    with contextlib.ExitStack() as held:
        confirm_lock = hosts.on_first(lambda: held.enter_context(sole_writer(run.path)))
        stored = _stored_config(run)
        inputs, mesh, start = _agreed_inputs(config, run, stored, documents)
        config, rows, mixture = inputs.config, inputs.rows, hosts.together(inputs.mixture)
        validation = hosts.together(lambda: data.Validation(config.data, inputs.corpus, run.path if stored else None))
        hosts.require_same("the validation sets", [list(validation.sets), validation.fingerprints])
        hosts.together(lambda: require_room(config, adam=adam))
        if change := Change.of(config.model, config.train):
            _log.info("%s stays frozen under a change of %s coefficients", config.train.init_from, f"{change.size:,}")
        if config.train.track_norms:
            require_covered(Proof.NORMS, config.model)
        described = hosts.together(lambda: describe_optimizer(optimizer, config.model))
        hosts.require_same("the optimizer", described)
        if stored is not None:
            hosts.on_first(lambda: require_same_optimizer(run, described))
        config = _with_resumed_dtype(config, mesh, run)
        execution = training_execution(config, mesh, run)
        hosts.require_same("the attention implementation", execution.attention)
        microbatch = hosts.gather(choose_microbatch(config, execution))[0]

        held.enter_context(_explaining_failed_writes(run.path))
        target = abstract_state(config, mesh, optimizer)
        if stored is not None and stored.train.steps != config.train.steps:
            rewind(run, stored, inputs.corpus, _items(target))
        hosts.on_first(lambda: _record_training(run, inputs, mixture))
        hosts.on_first(lambda: _write_start(run, inputs, stored, described, execution))
        hosts.on_first(lambda: validation.save(run.path))
        _stored_config(run)  # refuses a folder that the other hosts cannot see
        state = _restored_state(run, target, config)
        if state is None:
            state = init_state(config, mesh, getattr(start(), "params", None), optimizer)
        del start  # and with it the starting weights

        settings, first_step = config.train, int(state.step)
        log = hosts.on_first(
            lambda: held.enter_context(contextlib.closing(MetricsLog(run.path, first_step, settings.log_every)))
        )
        if log is not None and settings.wandb and first_step < (settings.steps or 0):
            log.followers.append(held.enter_context(contextlib.closing(Dashboard(run, config))).write)
        writer = checkpoints.CheckpointWriter(run.path, settings.keep_checkpoints, settings.last_flat_step)
        held.callback(writer.close)

        def save(state: TrainState) -> None:
            hosts.together(confirm_lock or (lambda: None))
            hosts.together(log.sync if log else lambda: None)
            writer.save(int(state.step), _items(state))

        rows_at = data.training_batches(
            mixture,
            batch_size=settings.batch_size,
            seed=settings.seed,
            limit=settings.row_limit(len(rows)),
            part=host_rows(mesh, settings.batch_size),
        )

        def batch_at(step: int) -> Batch:
            return place_batch(rows_at(step), mesh)

        step = make_step(config, execution, microbatch=microbatch, rows=len(rows), optimizer=optimizer)
        yield OpenRun(
            run, inputs, mixture, validation, execution, microbatch, state, step, batch_at, log, save, writer.wait
        )


@contextlib.contextmanager
def _explaining_failed_writes(run: epath.Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        state, then = "No checkpoint was removed", "continues"
        with contextlib.suppress(OSError):
            steps = checkpoints.saved_steps(run)
            state = f"The checkpoint of step {steps[0]} is intact" if steps else "The run has no checkpoint yet"
            then = "resumes" if steps else "starts again"
        raise UserError(
            f"Could not write in {run}: {error}. {state}. Make room or mend the storage; the same command then {then}."
        ) from error


def _stored_config(run: RunFolder) -> Config | None:
    seen = hosts.gather(run.holds_run())
    require(
        len(set(seen)) == 1,
        f"Only some hosts see the run in {run.path}. Give --out a gs:// path or a folder that all hosts share.",
    )
    return hosts.together(run.read_config) if seen[0] else None


def _agreed_inputs(
    config: Config, run: RunFolder, stored: Config | None, documents: Iterable[str] | None
) -> tuple[Inputs, Mesh, Callable[[], LanguageModel | None]]:
    """Also the mesh, and the model of `train.init_from`, which is read only if it is needed."""
    config = run_inputs.with_absolute_paths(config, stored)
    source, layout = config.train.init_from, config.mesh

    @functools.cache
    def start() -> LanguageModel | None:
        return None if source is None else load_sharded(source, lambda m: param_shardings(m, build_mesh(layout, m)))

    if source is not None:
        config = run_inputs.with_architecture(config, stored.model if stored else start().config)  # type: ignore[union-attr]
    config.model.check_length(max(config.data.seq_len, config.eval_len))
    mesh = build_mesh(layout, config.model)
    check_batch(config, mesh)
    inputs = hosts.together(
        lambda: (
            run_inputs.resumed_inputs(config, run, stored, documents)
            if stored
            else run_inputs.new_inputs(config, start(), documents)
        )
    )
    hosts.require_same("the corpus's fingerprint", inputs.corpus.fingerprint)
    hosts.require_same("the settings' hash", _settings_hash(inputs.config))
    return inputs, mesh, start


def _with_resumed_dtype(config: Config, mesh: Mesh, run: RunFolder) -> Config:
    """`auto` never moves a run into float16 part way, since weights trained in a wider type may overflow it."""

    def trained_in_wider_type() -> bool:
        steps = checkpoints.saved_steps(run.path)
        return bool(steps) and not checkpoints.has_item(run.path, steps[0], checkpoints.LOSS_SCALE)

    if config.model.dtype != "auto" or not uses_float16(config.model, mesh):
        return config
    if not hosts.from_first(trained_in_wider_type):
        return config
    _log.info("%s was not saved in float16, so it goes on in float32; model.dtype=float16 is faster", run.path)
    return dataclasses.replace(config, model=dataclasses.replace(config.model, dtype="float32"))


def _settings_hash(config: Config) -> str:
    """Hosts may keep their copies of the data in different places."""
    settings = {key: value for key, value in config.flat().items() if key not in _PLACES}
    settings["weights"] = sorted((name, part.weight) for name, part in config.data.mixture.items())
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:12]


def _record_training(run: RunFolder, inputs: Inputs, mixture: data.Mixture) -> None:
    """Before any step, so that no checkpoint has seen more than the record says."""
    settings = inputs.config.train
    rows = (settings.steps or 0) * settings.batch_size
    data.record_training(run.path, inputs.corpus, mixture, rows=rows, seed=settings.seed, start=settings.init_from)


def _write_start(
    run: RunFolder, inputs: Inputs, stored: Config | None, optimizer: dict[str, Any] | None, execution: Execution
) -> None:
    """Until `config.yaml` exists the folder is not a run, and a start that was killed is done again."""
    if stored is None:
        inputs.corpus.save(run.path)
        write_optimizer(run, optimizer)
    if stored is None or (stored != inputs.config and not run.is_finished()):
        run.write_config(inputs.config)
    write_record(run, inputs.config, execution)


def _items(state: TrainState) -> checkpoints.Items:
    """The weights stand alone, and so does a change, so that loading either reads nothing else."""
    training = {"optimizer": state.optimizer, "tracking": state.tracking, "step": state.step}
    items: checkpoints.Items = {"params": state.params, "training": training}
    if state.loss_scale is not None:
        items[checkpoints.LOSS_SCALE] = state.loss_scale
    if isinstance(state.optimizer, ChangeState):
        items["change"] = {"coefficients": state.optimizer.coefficients}
    return items


def _restored_state(run: RunFolder, target: TrainState, config: Config) -> TrainState | None:
    restored = checkpoints.restore_newest(run.path, _items(target))
    if restored is None:
        require(
            not hosts.gather(run.is_finished())[0],
            f"{run.path} holds the results of a finished run, but no checkpoint. To train again, give another --out.",
        )
        return None
    step, items = restored
    hosts.on_first(lambda: checkpoints.set_aside_after(run.path, step))
    if step < (config.train.steps or 0):
        _log.info("resuming %s from step %d", run.path, step)
    else:
        _log.info("%s has already taken all its steps; to train again, give another --out", run.path)
    loss_scale = items.get(checkpoints.LOSS_SCALE)
    if loss_scale is None and target.loss_scale is not None:
        loss_scale = jax.device_put(jax.device_get(initial_loss_scale(config)), target.step.sharding)
    return TrainState(params=items["params"], **items["training"], loss_scale=loss_scale)
