"""Noticing that a part of a model was replaced, as by `model.blocks = jax.tree.map(change, model.blocks)`."""

from collections.abc import Iterable
from typing import Any

from flax import nnx

from zoo.errors import ZooError
from zoo.sharding.variables import values


class Wiring:
    """Which modules and variables some models are made of. To check that takes no walk through their graphs."""

    def __init__(self, models: Iterable[nnx.Module]) -> None:
        self._models = list(models)
        self._form = self._current_form()
        self._links = self._current_links()

    def has_new_parts(self) -> bool:
        """Since the last call. Parts of another class or shape are refused, because the step was built for the old."""
        if all(attributes.get(name) is part for attributes, name, part in self._links):
            return False
        if differences := self._form ^ self._current_form():
            raise ZooError(
                f"{min(differences, key=str)[1]} was replaced by a part of another class or shape after the trainer "
                "was made. Make a new Trainer for the changed model."
            )
        self._links = self._current_links()
        return True

    def _current_links(self) -> list[tuple[dict[str, Any], str, Any]]:
        return [
            (vars(module), name, part)
            for model in self._models
            for _, module in nnx.iter_modules(model)
            for name, part in vars(module).items()
            if isinstance(part, nnx.Module | nnx.Variable) and not isinstance(part, nnx.Intermediate)
        ]

    def _current_form(self) -> set[tuple[int, str, Any]]:
        form: set[tuple[int, str, Any]] = set()
        for index, model in enumerate(self._models):
            form |= {(index, "/".join(map(str, keys)), type(module)) for keys, module in nnx.iter_modules(model)}
            form |= {(index, path, getattr(x, "shape", None)) for path, x in values(model).items()}
        return form
