"""`zoo.train`: a whole run, from options to a run folder."""

import contextlib
import functools
import math
import signal
from collections.abc import Iterator, Mapping
from typing import Any

from zoo.checkpoints.folders import check_writable, saved_steps
from zoo.checkpoints.reader import RANDOM
from zoo.checkpoints.retention import best
from zoo.commands.train import memory
from zoo.commands.train.display import Display, summary
from zoo.commands.train.metrics import MetricsLog
from zoo.commands.train.profiling import Profile
from zoo.commands.train.resuming import check_same_run
from zoo.commands.train.setup import Setup, prepare_on_every_host
from zoo.data.batch import Batch
from zoo.errors import ZooError
from zoo.runtime.compilation import compilation_cache
from zoo.runtime.lockstep import Stopped, in_step, on_first, together
from zoo.runtime.output import forgiving_output
from zoo.runtime.signals import deferred_signals
from zoo.sharding.variables import initialize
from zoo.sources.lookup import SourceLike
from zoo.training.optimizers import optimizer
from zoo.training.trainer import Trainer


def train(
    source: SourceLike = "gpt-nano", *, set: Mapping[str, Any] | None = None, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Train or resume, as `zoo train` does, and return the last line of metrics.jsonl with the run folder as `out`.

    `options` are that command's flags, with underscores. `set` overrides fields of the model's config. A run that is
    resumed keeps its own values for those left out. After Ctrl-C, SIGTERM or SIGHUP it saves, and then raises
    `KeyboardInterrupt` or `SystemExit`.
    """
    with forgiving_output():
        return _train(prepare_on_every_host(source, options, set or {}), quiet)


def _train(setup: Setup, quiet: bool) -> dict[str, Any]:
    display = Display(quiet)
    folder = setup.folder
    with compilation_cache(), memory.advised(setup), contextlib.ExitStack() as stack:
        stack.callback(setup.batches.close)
        stack.callback(setup.validation.close)
        with together():
            first = setup.batches.peek()  # ids that the model lacks most likely show here, before anything is written

        def claim() -> None:
            stack.enter_context(folder.claimed())
            check_same_run(folder, setup.record["identity"], setup.source.config)

        on_first(claim)
        check_writable(folder.path)
        resume = bool(on_first(lambda: saved_steps(folder.path)))
        trainer = _trainer(setup, display, resume, packed="segments" in first)
        if trainer.steps < setup.options.steps:
            _Run(setup, trainer, display).to_the_end()
        else:
            _finish(setup, trainer, display)
        return {**on_first(lambda: folder.last_row() or {"step": trainer.steps}), "out": folder.name}


def _trainer(setup: Setup, display: Display, resume: bool, packed: bool) -> Trainer:
    model = setup.model
    options = setup.options
    folder = setup.folder
    tx = optimizer(model, options.optimizer, setup.schedule(), weight_decay=options.weight_decay, clip=options.clip)
    make = functools.partial(
        Trainer, model, tx, microbatches=options.microbatches, loss=setup.source.loss, freeze=options.freeze
    )
    trainer = make()
    for label, text in summary(setup, trainer, packed):
        display.say(label, text)
    if warning := memory.warning(setup, trainer):
        display.warn(warning)
    if not resume:
        if folder.stored:
            display.say("restarted", "this run has no checkpoint, so it and its metrics start again")
        setup.source.fill(model, options.seed)
        trainer = make()
        if setup.source.checkpoint:
            display.say("at first", f"val_loss {trainer.evaluate(setup.validation)['loss']:.4f}")
        return trainer
    if not folder.stored:
        display.warn(f"{folder.name} has no config.json, so only the model's shapes and the data are checked.")
    initialize(model, setup.source.factory(options.seed), RANDOM)
    trainer.steps, trainer.opt_state = trainer._saves.restore(
        folder.path, trainer.opt_state, setup.batches, display.warn
    )
    if trainer.steps < options.steps:
        display.say("resumed", f"from step {trainer.steps}")
        if folder.stored and (before := folder.stored["options"]["steps"]) != options.steps:
            display.say("schedule", f"the learning rate now decays over {options.steps} steps, not {before}")
    return trainer


def _finish(setup: Setup, trainer: Trainer, display: Display) -> None:
    """A run may have been stopped after its last step, but before its last validation."""
    folder = setup.folder
    step = trainer.steps
    last = on_first(folder.last_row)
    if last and last["step"] == step and "val_loss" not in last:
        scores = _scores(trainer.evaluate(setup.validation))
        on_first(lambda: folder.amend_last_row(scores))
    display.say("done", f"{folder.name} is at step {step} already. Raise --steps to go on, or choose another --out.")


def _scores(means: Mapping[str, Any]) -> dict[str, float]:
    return {f"val_{name}": mean for name, mean in means.items() if name != "weight" and isinstance(mean, float)}


class _Run:
    """The steps of a run. Each choice in here follows from values that all processes share."""

    def __init__(self, setup: Setup, trainer: Trainer, display: Display) -> None:
        self._setup = setup
        self._trainer = trainer
        self._display = display
        self._position = setup.batches.get_state()  # as of the last step; the batches themselves are ahead of it
        self._saved = trainer.steps
        self._overdue = False
        self._best = on_first(lambda: best(setup.folder.path, trainer.steps))

    def to_the_end(self) -> None:
        setup = self._setup
        trainer = self._trainer
        display = self._display
        try:
            with contextlib.ExitStack() as stack:
                self._signal = stack.enter_context(deferred_signals(display.warn))
                self._log = stack.enter_context(contextlib.closing(MetricsLog(setup, display, trainer.steps)))
                stack.enter_context(display.progress(trainer.steps, setup.options.steps))
                self._take_steps(stack.enter_context(contextlib.closing(Profile(setup, trainer.steps, display))))
                trainer.wait()
        except Stopped as stop:
            display.say("stopped", f"by {signal.Signals(stop.signal).name}. {self._how_to_go_on()}")
            raise (KeyboardInterrupt() if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal)) from None
        if self._best and self._best[0] != trainer.steps:
            display.say("best", f"val_loss {self._best[1]:.4f}, in {setup.folder.name}/checkpoints/{self._best[0]}")
        display.say("saved", f"{setup.folder.name}, step {trainer.steps}")

    def _take_steps(self, profile: Profile) -> None:
        options = self._setup.options
        trainer = self._trainer
        log = self._log
        batches = in_step(self._draw(), self._signal)
        for step in range(trainer.steps + 1, options.steps + 1):
            with self._keeping_progress():
                batch, self._position = next(batches)
            with profile.around(step, log):
                log.add(step, trainer.step(batch))
            last = step == options.steps
            validate, save = (last or (n > 0 and step % n == 0) for n in (options.eval_every, options.save_every))
            if validate or save or self._overdue:
                log.drain()
                with log.paused():
                    self._pause(validate, save or self._overdue, last)
            self._stop_if(log.skipped_in_a_row >= options.max_skipped)

    def _pause(self, validate: bool, save: bool, last: bool) -> None:
        log = self._log
        step = self._trainer.steps
        with self._keeping_progress():
            scores = _scores(self._trainer._evaluate(self._setup.validation, self._signal)) if validate else {}
        log.write(scores)
        loss = scores.get("val_loss", math.nan)
        self._stop_if(last and log.skipped_in_a_row > 0 and not math.isfinite(loss))
        self._stop_if(log.skipped_in_a_row >= self._setup.options.max_skipped)
        improved = loss < (self._best[1] if self._best else math.inf) and (save or self._setup.options.save_every > 0)
        # Weights that give no finite gradient may be lost for good, and must not push out the checkpoints before them.
        self._overdue = save and log.skipped_in_a_row > 0 and not last
        if improved or (save and not self._overdue):
            self._save(loss if math.isfinite(loss) else None)
        if improved:
            self._best = step, loss

    def _draw(self) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """A write that failed on one process comes out here, because here all processes hear of it."""
        batches = self._setup.batches
        for _ in range(self._trainer.steps, self._setup.options.steps):
            self._trainer._saves.writer.check()
            self._log.check()
            yield next(batches), batches.get_state()

    def _save(self, val_loss: float | None) -> None:
        setup = self._setup
        trainer = self._trainer
        trainer.wait()
        with together():
            self._log.commit()  # first, so that a checkpoint's steps are all logged
        state = trainer.steps, trainer.opt_state, setup.batches, self._position
        trainer._saves.start(setup.folder.path, *state, setup.options.keep, val_loss=val_loss)
        self._saved = trainer.steps

    @contextlib.contextmanager
    def _keeping_progress(self) -> Iterator[None]:
        """Neither a signal nor a bad record that turns up late must cost the steps since the last checkpoint."""
        try:
            yield
        except (Stopped, ZooError) as error:
            self._log.drain()
            self._log.write()
            self._trainer.wait()
            if self._trainer.steps > self._saved:
                self._save(None)
                self._trainer.wait()
            if isinstance(error, Stopped) or not self._saved:
                raise
            raise ZooError(
                f"{error}\nStep {self._saved} is saved. The same command resumes it; for other data, give it as SOURCE."
            ) from None

    def _stop_if(self, diverged: bool) -> None:
        if diverged:
            count = self._log.skipped_in_a_row
            log = self._log
            self._trainer.wait()
            last = f"The last checkpoint is step {self._saved}" if self._saved else "Nothing was saved"
            raise ZooError(
                f"Training diverged at step {log.step - count + 1}: the loss or the gradient was not finite in {count} "
                f"steps in a row, which were skipped. {last}. Try a lower --lr in another --out."
            )

    def _how_to_go_on(self) -> str:
        return f"Step {self._saved} is saved; the same command resumes it." if self._saved else "No step was taken."
