"""A whole run: check everything, start or resume the folder, train, and sum up. Every host calls `train`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from etils import epath
from jax.sharding import Mesh

from jaxntp import data, hosts
from jaxntp.config import Config
from jaxntp.config.checks import require
from jaxntp.errors import UserError
from jaxntp.model.execution import Execution
from jaxntp.runs import checkpoints
from jaxntp.runs.folder import AFTER_FAILED_WRITE, RunFolder
from jaxntp.runs.language_model import LanguageModel
from jaxntp.runs.loading import load_sharded
from jaxntp.runs.lock import sole_writer
from jaxntp.runs.metrics import MetricsLog
from jaxntp.training import inputs as run_inputs
from jaxntp.training.attention import training_execution, write_record
from jaxntp.training.evaluation import evaluate
from jaxntp.training.hardware import check_batch, choose_microbatch
from jaxntp.training.inputs import Inputs
from jaxntp.training.loop import Row, run_steps
from jaxntp.training.mesh import build_mesh, host_rows, param_shardings, place_batch
from jaxntp.training.signals import catching_stop_signals
from jaxntp.training.step import TrainState, abstract_state, init_state, make_step
from jaxntp.training.summary import summarize

_log = logging.getLogger(__name__)
_LONG_EVALUATION = 250
"""In batches of test text. A preemption during a last evaluation this long should not cost any training."""
_PLACES = ("data.train", "data.test", "data.tokenizer", "train.init_from")


class Watcher:
    """Told how a run is going. This one shows nothing."""

    preparing: data.Progress | None = None

    def started(self, inputs: Inputs, step: int) -> None:
        """Training is about to continue after `step`."""

    def stepped(self, row: Row, tokens_per_second: float | None) -> None:
        """`row` has gone into `metrics.jsonl`."""


class Outcome(NamedTuple):
    model: LanguageModel
    step: int
    summary: dict[str, Any] | None
    """None if a signal stopped the run before its last step."""
    signal: int | None
    """The signal that this host received, if any."""


def train(config: Config, out: epath.PathLike, watcher: Watcher | None = None) -> Outcome:
    """Train `config` in the folder `out`, from its newest checkpoint if it already holds this run."""
    run, watcher = RunFolder.at(out), watcher or Watcher()
    hosts.on_first(run.require_ours)
    stored = _stored_config(run)
    config = run_inputs.with_absolute_paths(config, stored)

    @functools.cache
    def starting_model() -> LanguageModel | None:
        if config.train.init_from is None:
            return None
        return load_sharded(
            config.train.init_from, lambda model: param_shardings(model, build_mesh(config.mesh, model))
        )

    if config.train.init_from is not None:
        config = run_inputs.with_architecture(config, stored.model if stored else starting_model().config)  # type: ignore[union-attr]
    config.model.check_length(max(config.data.seq_len, config.eval_len))
    mesh = build_mesh(config.mesh, config.model)
    check_batch(config, mesh)
    inputs = hosts.together(
        lambda: (
            run_inputs.resumed_inputs(config, run, stored, watcher.preparing)
            if stored
            else run_inputs.new_inputs(config, starting_model(), watcher.preparing)
        )
    )
    hosts.require_same("the corpus's fingerprint", inputs.corpus.fingerprint)
    hosts.require_same("the settings' hash", _settings_hash(inputs.config))
    execution = training_execution(inputs.config, mesh, run)
    hosts.require_same("the attention implementation", execution.attention)

    with contextlib.ExitStack() as held:
        confirm = hosts.together(lambda: held.enter_context(sole_writer(run.path)) if hosts.is_first() else None)
        hosts.on_first(lambda: _write_inputs(run, inputs, stored))
        hosts.on_first(lambda: write_record(run, inputs.config, execution))
        _stored_config(run)  # refuses a folder that the other hosts cannot see
        state = _restored_state(run, inputs.config, mesh)
        if state is None:
            state = init_state(inputs.config, mesh, getattr(starting_model(), "params", None))
        starting_model.cache_clear()
        watcher.started(inputs, int(state.step))
        try:
            return _continue(run, inputs, state, execution, watcher, confirm or (lambda: None))
        except OSError as error:
            raise UserError(f"Could not write in {run.path}: {error}. {AFTER_FAILED_WRITE}") from error


def _stored_config(run: RunFolder) -> Config | None:
    seen = hosts.gather(run.holds_run())
    require(
        len(set(seen)) == 1,
        f"Only some hosts see the run in {run.path}. Give --out a gs:// path or a folder that all hosts share.",
    )
    return hosts.together(run.read_config) if seen[0] else None


def _settings_hash(config: Config) -> str:
    """Hosts may keep their copies of the data in different places."""
    settings = {key: value for key, value in config.flat().items() if key not in _PLACES}
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:12]


def _write_inputs(run: RunFolder, inputs: Inputs, stored: Config | None) -> None:
    """`config.yaml` comes last: until it exists the folder is not a run, and a start that was killed is done again."""
    if stored is None:
        require(not run.holds_run(), f"Another process has just started a run in {run.path}. Try again.")
        inputs.corpus.save(run.path)
    if stored is None or (stored != inputs.config and not run.is_finished()):
        run.write_config(inputs.config)


def _items(state: TrainState) -> checkpoints.Items:
    """The weights stand alone, so that loading a model reads nothing else."""
    return {"params": state.params, "training": {name: getattr(state, name) for name in state._fields[1:]}}


def _restored_state(run: RunFolder, config: Config, mesh: Mesh) -> TrainState | None:
    restored = checkpoints.restore_newest(run.path, _items(abstract_state(config, mesh)))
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
    return TrainState(params=items["params"], **items["training"])


def _continue(
    run: RunFolder,
    inputs: Inputs,
    state: TrainState,
    execution: Execution,
    watcher: Watcher,
    confirm_lock: Callable[[], None],
) -> Outcome:
    config, corpus, rows = inputs
    mesh, settings = execution.mesh, config.train
    assert mesh is not None
    microbatch = hosts.gather(choose_microbatch(config, execution))[0]
    batch_at = data.training_batches(
        rows,
        batch_size=settings.batch_size,
        seed=settings.seed,
        limit=settings.row_limit(len(rows)),
        part=host_rows(mesh, settings.batch_size),
    )
    first_step, speed = int(state.step), None

    with contextlib.ExitStack() as held:
        signals = held.enter_context(catching_stop_signals())
        log = hosts.together(lambda: MetricsLog(run.path, first_step, settings.log_every) if hosts.is_first() else None)
        if log is not None:
            held.callback(log.close)
        writer = held.enter_context(
            contextlib.closing(checkpoints.CheckpointWriter(run.path, settings.keep_checkpoints))
        )

        def record(row: Row, tokens_per_second: float | None) -> None:
            nonlocal speed
            speed = tokens_per_second
            if log is not None:
                log.write(row, speed)
                watcher.stepped(row, speed)

        def save(state: TrainState) -> None:
            hosts.on_first(confirm_lock)
            hosts.together(log.sync if log else lambda: None)
            writer.save(int(state.step), _items(state))

        state = run_steps(
            make_step(config, execution, microbatch=microbatch, rows=len(rows)),
            state,
            lambda step: place_batch(batch_at(step), mesh),
            settings,
            record=record,
            evaluate=_split_scorer(inputs, execution),
            save=save,
            should_stop=lambda: bool(signals),
            save_before_last=corpus.test.tokens > _LONG_EVALUATION * settings.batch_size * config.data.seq_len,
        )

    step, summary = int(state.step), None
    if step == settings.steps:
        if step > first_step or not hosts.gather(run.is_finished())[0]:
            hosts.on_first(lambda: run.write_json("summary.json", summarize(run, inputs, execution, microbatch, speed)))
        summary = hosts.gather(run.read_json("summary.json") if hosts.is_first() else None)[0]
    model = LanguageModel(config.model, state.params, corpus.tokenizer, config.data.seq_len, run)
    return Outcome(model, step, summary, signals[0] if signals else None)


def _split_scorer(inputs: Inputs, execution: Execution) -> Callable[[TrainState, bool], Row]:
    """Both splits are cut into rows in the same way and scored by the same evaluator, so their gap has one cause."""
    config, corpus, _ = inputs
    splits = {
        name: data.scoring_rows(documents, config.eval_len, config.data.packing)
        for name, documents in (("train", corpus.train), ("test", corpus.test))
    }

    def score(state: TrainState, last: bool) -> Row:
        limit = max(config.train.eval_rows, len(splits["test"]) if last else 0)
        row: Row = {}
        for name, rows in splits.items():
            result = evaluate(state.params, config.model, rows, execution, limit=limit)
            row |= {f"eval/{name}_loss": result.loss, f"eval/{name}_tokens": result.tokens}
            if last:
                row[f"eval/{name}_loss_by_position"] = result.by_position.tolist()
        return row

    return score
