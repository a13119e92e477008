"""Optimizers that know the logical axes, and the layout of any optimizer's state."""

from typing import Any

import jax
import optax
from flax import nnx

from zoo.errors import ZooError, unknown
from zoo.sharding.layout import Layout
from zoo.sharding.variables import layout_of, path_of


def optimizer(
    model: nnx.Module,
    name: str = "adamw",
    learning_rate: float | optax.Schedule = 3e-4,
    *,
    weight_decay: float = 0.1,
    b1: float = 0.9,
    b2: float = 0.95,
    eps: float = 1e-8,
    clip: float | None = 1.0,
) -> optax.GradientTransformation:
    """AdamW after clipping the global norm to `clip`. Only matrices decay, told by their logical axes."""
    if name != "adamw":
        raise unknown("optimizer", name, ["adamw"], "Trainer takes any Optax transformation.")
    layout = layout_of(model)

    def decays(keys: tuple[Any, ...], _: Any) -> bool:
        path = path_of(keys)
        if path not in layout.params:
            raise ZooError(f"This optimizer was built for a model that has no {path}.")
        # `layers` and `expert` only stack tensors, and `head_dim` is the lesser half of one feature axis.
        return sum(axis not in ("layers", "expert", "head_dim") for axis in layout.params[path].axes) > 1

    def mask(params: Any) -> Any:
        return jax.tree.map_with_path(decays, params)

    adamw = optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=mask)
    return optax.chain(optax.clip_by_global_norm(clip) if clip else optax.identity(), adamw)


def state_shardings(layout: Layout, state: Any) -> Any:
    """A leaf that is filed under a parameter's path and has its shape takes its update layout. Others are copied."""

    def sharding(keys: tuple[Any, ...], leaf: Any) -> jax.sharding.NamedSharding:
        for start in range(len(keys)):
            placement = layout.params.get(path_of(keys[start:]))
            if placement and placement.shape == leaf.shape:
                return layout.sharding(placement.update).with_memory_kind("pinned_host" if layout.offload else "device")
        return layout.sharding()

    return jax.tree.map_with_path(sharding, state)
