"""The trainer: one jitted step around any model, loss and Optax transformation."""

import functools
import os
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from zoo import checkpoint
from zoo.checkpoint import RANDOM, WEIGHTS, Checkpoint
from zoo.data.batch import Batch, as_arrays, check_ranges, count_rows
from zoo.errors import ZooError, check_int
from zoo.files import PathLike
from zoo.sharding.variables import assign, is_key, layout_of, path_of, values, variables
from zoo.training.gradients import Arrays, Sums
from zoo.training.optimizers import state_shardings
from zoo.training.program import Loss, Program, default_loss


class Trainer:
    """Trains `model` in place with `tx`, to which it adds nothing.

    `loss(model, batch)` returns `(sum, weight, metrics)`; the sum and each metric are divided by the step's total
    weight. With `donate`, a step deletes the arrays that held the old weights, also in an `nnx.clone` of the model.
    """

    _trains = True  # whether `step` sees the model in training mode

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation,
        *,
        microbatches: int = 1,
        loss: Loss | None = None,
        donate: bool = True,
    ) -> None:
        check_int("microbatches", microbatches)
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise ZooError(f"tx must be an Optax transformation, like optax.adamw(3e-4); found {tx!r}.")
        self.model = model
        self.steps = 0
        self._layout = layout = layout_of(model)
        self._microbatches = microbatches
        self._reads_targets = loss is None  # a user's loss may give them any meaning
        self._params, self._state = variables(model, nnx.Param), variables(model, nnx.Not(nnx.Param))
        self._writer: checkpoint.Writer | None = None
        self._runs: dict[str, set[int]] = {}  # by folder, the steps that this trainer saved or resumed from
        self._on_disk: tuple[list[weakref.ref], Any] = ([], None)  # the arrays and data position as last saved

        program = Program(model, tx, loss or default_loss, microbatches, self._trains)
        params, _ = self._arrays()
        abstract = jax.eval_shape(program.init, params)
        opt_shardings = state_shardings(layout, abstract)
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in params.values()):  # a model to compile for, not to run
            self.opt_state = jax.tree.map(lambda x, s: x.update(sharding=s), abstract, opt_shardings)
        else:
            self.opt_state = jax.jit(program.init, out_shardings=opt_shardings)(params)
        storage = {path: layout.sharding(layout.params[path].storage) for path in params}
        self._step = jax.jit(
            program.step,
            out_shardings=(storage, layout.sharding(), opt_shardings, layout.sharding()),
            donate_argnums=(0, 1, 2) if donate else (),
        )
        self._measure = jax.jit(program.measure, out_shardings=layout.sharding())

    def step(self, batch: Batch) -> dict[str, jax.Array]:
        """One update from a global batch. Returns `loss`, `grad_norm`, `weight` and the loss's metrics, unawaited."""
        batch = self._place(batch, self._microbatches)
        params, state, self.opt_state, metrics = self._step(*self._arrays(), self.opt_state, batch)
        for held, arrays in ((self._params, params), (self._state, state)):
            for path, array in arrays.items():
                held[path].set_raw_value(array)
        self.steps += 1
        return metrics

    def lower(self, batch: Batch) -> jax.stages.Lowered:
        """The step for batches like this one, which may consist of `jax.ShapeDtypeStruct`s."""
        batch = as_arrays(batch)
        self._layout.check_batch(count_rows(batch), self._microbatches)
        like = functools.partial(jax.ShapeDtypeStruct, sharding=self._layout.batch_sharding)
        shapes = jax.tree.map(lambda x: like(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)), batch)
        return self._step.lower(*self._arrays(), self.opt_state, shapes)

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, Any]:
        """The weighted mean loss and metrics over all of `batches`, with dropout off."""
        if getattr(batches, "endless", False):
            raise ZooError("These batches never end. Evaluate on split='val', or on itertools.islice(batches, n).")
        if isinstance(batches, dict):
            raise ZooError("evaluate takes several batches. For one, pass [batch].")
        totals: Sums | None = None
        pending: Sums | None = None
        for batch in batches:  # sums are fetched one batch late, so that the devices stay busy
            ready, pending = pending, self._measure(*self._arrays(), self._place(batch, None))
            totals = _add(totals, ready)
        if pending is None:
            raise ZooError("There are no batches to evaluate.")
        return {name: value.tolist() for name, value in _add(totals, pending).report().items()}

    def save(self, path: PathLike, batches: Any = None, *, wait: bool = True) -> None:
        """Save this step in the run folder `path`, with the position and tokenizer or classes of `batches`.

        With `wait=False` the files are written while training goes on; `wait()` blocks until they are whole.
        """
        self._start_save(path, batches)
        if wait or not checkpoint.FINISHES_AT_EXIT:
            self.wait()

    def _start_save(self, path: PathLike, batches: Any) -> None:
        """Always in the background, for a caller that is sure to `wait`."""
        run = checkpoint.absolute(path)
        self._writer = self._writer or checkpoint.Writer()
        self.wait()
        saved, ours = checkpoint.saved_steps(run), self._runs.setdefault(str(run), set())
        if (saved and (saved[-1] not in ours or saved[-1] > self.steps)) or (run / "meta").exists():
            raise ZooError(
                f"{os.fspath(path)} holds a checkpoint that this trainer does not continue. "
                "Save to another folder, or resume from it with restore()."
            )
        position = None if batches is None else _resumable(batches).get_state()
        if self.steps not in saved:
            ours.add(self.steps)
            self._writer.start(
                checkpoint.step_path(run, self.steps),
                self.model,
                getattr(batches, "tokenizer", None),
                self._training_state(),
                step=self.steps,
                classes=getattr(batches, "classes", None),
                data=position,
            )
            self._remember(position)
        elif not self._unchanged(position):
            raise ZooError(
                f"{os.fspath(path)} holds step {self.steps} already, with other weights or another data position. "
                "It will not be overwritten: save to another folder, or after another step."
            )

    def wait(self) -> None:
        """Block until the last save is whole. A save that failed raises here."""
        if self._writer:
            self._writer.wait()

    def restore(self, path: PathLike, batches: Any = None) -> int:
        """Resume from a run's latest checkpoint, or from a given one, under this model's layout. Returns the step."""
        self.wait()
        saved, like = Checkpoint.open(path), self._training_state()
        if "step" not in saved.meta:
            raise ZooError(f"{saved.path} holds weights only, so there is nothing to resume. Open it with zoo.load.")
        saved.check_weights(self.model)
        for group, arrays in like.items():
            saved.check(group, {name: x.shape for name, x in arrays.items()})
        if batches is not None and saved.meta["data"] is None:
            raise ZooError(f"{saved.path} was saved without its batches, so it has no position to give them.")
        read = {group: saved.read(group, x) for group, x in {"weights": values(self.model, WEIGHTS), **like}.items()}
        if batches is not None:
            _resumable(batches).set_state(saved.meta["data"])
        for name, x in values(self.model, RANDOM).items():
            if is_key(x):
                read["random"][name] = jax.random.wrap_key_data(read["random"][name], impl=jax.random.key_impl(x))
        assign(self.model, {**read["weights"], **read["random"]})
        self.opt_state = jax.tree.map_with_path(lambda keys, _: read["optimizer"][_name(keys)], self.opt_state)
        self.steps = saved.meta["step"]
        self._runs[str(saved.path.parent.parent)] = {self.steps}
        self._remember(saved.meta["data"])
        return self.steps

    def _remember(self, position: Any) -> None:
        self._on_disk = [weakref.ref(x) for x in jax.tree.leaves((self._arrays(), self.opt_state))], position

    def _unchanged(self, position: Any) -> bool:
        before, now = self._on_disk[0], jax.tree.leaves((self._arrays(), self.opt_state))
        return position in (None, self._on_disk[1]) and [id(ref()) for ref in before] == list(map(id, now))

    def _arrays(self) -> tuple[Arrays, Arrays]:
        params, state = ({path: v.get_raw_value() for path, v in held.items()} for held in (self._params, self._state))
        return params, state

    def _training_state(self) -> dict[str, Arrays]:
        """What a resume needs beside the weights. Random keys are stored as their plain integers."""
        random = values(self.model, RANDOM)
        for path, x in random.items():
            random[path] = jax.random.key_data(x) if is_key(x) else x
        return {
            "optimizer": {_name(keys): x for keys, x in jax.tree.leaves_with_path(self.opt_state)},
            "random": random,
        }

    def _place(self, batch: Batch, microbatches: int | None) -> Batch:
        """The batch on the devices. For evaluation (no `microbatches`), rows that do not divide are not split."""
        batch = as_arrays(batch)
        rows, sharding = count_rows(batch), self._layout.batch_sharding
        if microbatches:
            self._layout.check_batch(rows, microbatches)
        elif rows % self._layout.replicas:
            sharding = self._layout.sharding()
        leaves = jax.tree.leaves(batch)
        if all(getattr(x, "sharding", None) == sharding for x in leaves):
            return batch  # checking it here would wait for the devices; the loaders checked it on the host
        if not sharding.is_fully_addressable:
            raise ZooError("With several processes, a batch must come from a loader or from zoo.data.host_to_global.")
        on_host = jax.tree.map(np.asarray, batch)
        check_ranges(on_host, self._layout.lengths, with_targets=self._reads_targets)
        return jax.device_put(on_host, sharding)


def _add(totals: Sums | None, sums: Sums | None) -> Any:
    sums = jax.tree.map(lambda x: np.asarray(x, np.float64), sums)
    return sums if totals is None else jax.tree.map(np.add, totals, sums)


def _name(keys: tuple[Any, ...]) -> str:
    return path_of(keys) or "state"


def _resumable(batches: Any) -> Any:
    if not (hasattr(batches, "get_state") and hasattr(batches, "set_state")):
        raise ZooError(f"A {type(batches).__name__} has no position. Pass the iterator from zoo.data, or from Grain.")
    return batches
