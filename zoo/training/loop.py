"""`zoo.train`: a whole run, from options to a run folder."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from zoo.checkpoint import RANDOM, saved_steps
from zoo.compilation import compilation_cache
from zoo.errors import ZooError
from zoo.options import TrainOptions
from zoo.sharding.variables import initialize
from zoo.sources import SourceLike
from zoo.training.display import Display, summary
from zoo.training.metrics import MetricsLog
from zoo.training.optimizers import optimizer
from zoo.training.setup import Setup, prepare
from zoo.training.trainer import Trainer


def train(
    source: SourceLike = "gpt-nano", *, set: Mapping[str, Any] | None = None, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Train or resume, as `zoo train` does, and return the last line of metrics.jsonl with the run folder as `out`.

    `options` are that command's flags, with underscores. `set` overrides fields of the model's config.
    """
    setup = prepare(source, TrainOptions.of(options), set or {})
    display, out = Display(quiet), setup.folder.path
    done = max(saved_steps(out), default=0)
    if done >= setup.options.steps:
        display.say("done", f"{out} is at step {done} already. Raise --steps to go on, or choose another --out.")
    else:
        with compilation_cache(), contextlib.closing(setup.batches), contextlib.closing(setup.validation):
            _run(setup, _trainer(setup, display, resume=done > 0), display)
        display.say("saved", f"{out}, step {setup.options.steps}")
    return {**(setup.folder.rows() or [{"step": done}])[-1], "out": str(out)}


def _trainer(setup: Setup, display: Display, resume: bool) -> Trainer:
    model, options = setup.model, setup.options
    tx = optimizer(model, "adamw", setup.schedule(), weight_decay=options.weight_decay, clip=options.clip)
    trainer = Trainer(model, tx, microbatches=options.microbatches, loss=setup.source.loss)
    for label, text in summary(setup, model, trainer.opt_state):
        display.say(label, text)
    position = setup.batches.get_state()
    next(setup.batches)  # ids that the model lacks most likely show in the first batch, before any compile
    setup.batches.set_state(position)
    if not resume:
        if setup.folder.stored:
            display.say("restarted", "this run has no checkpoint, so it and its metrics start again")
        setup.source.fill(model, options.seed)
        return Trainer(model, tx, microbatches=options.microbatches, loss=setup.source.loss)
    initialize(model, setup.source.factory(options.seed), RANDOM)
    display.say("resumed", f"from step {trainer.restore(setup.folder.path, setup.batches)}")
    if setup.folder.stored and (before := setup.folder.stored["options"]["steps"]) != options.steps:
        display.say("schedule", f"the learning rate now decays over {options.steps} steps, not {before}")
    return trainer


def _run(setup: Setup, trainer: Trainer, display: Display) -> None:
    options, log = setup.options, MetricsLog(setup, display)
    if jax.process_index() == 0:
        setup.folder.begin(setup.record, trainer.steps)
    display.start(trainer.steps, options.steps)
    try:
        for step in range(trainer.steps + 1, options.steps + 1):
            with _keeping_progress(setup, trainer, log):
                batch = next(setup.batches)
            log.add(step, trainer.step(batch))
            validate, save = (
                step == options.steps or (every and step % every == 0)
                for every in (options.eval_every, options.save_every)
            )
            if validate or save:
                log.drain()
                with log.paused():
                    with _keeping_progress(setup, trainer, log):
                        scores = _validate(setup, trainer) if validate else {}
                    log.write(last=scores)
                    if save:  # after the metrics, so that a checkpoint's steps are all logged and finite
                        trainer._start_save(setup.folder.path, setup.batches)
    finally:
        display.stop()
        trainer.wait()


@contextlib.contextmanager
def _keeping_progress(setup: Setup, trainer: Trainer, log: MetricsLog) -> Iterator[None]:
    """A bad record that turns up late must not cost the steps taken since the last checkpoint."""
    try:
        yield
    except ZooError as error:
        log.drain()
        log.write()
        trainer.save(setup.folder.path, setup.batches)
        raise ZooError(
            f"{error}\nStep {trainer.steps} is saved. With other data, go on from this run as SOURCE."
        ) from None


def _validate(setup: Setup, trainer: Trainer) -> dict[str, float]:
    means = trainer.evaluate(setup.validation)
    return {f"val_{name}": mean for name, mean in means.items() if name != "weight" and isinstance(mean, float)}
