"""LoRA: a model's weights are frozen, and each adapted matrix gains the product of two thin ones."""

import dataclasses
import math
import re
import zlib
from collections.abc import Container, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.errors import ZooError, check_int, check_number, check_seed
from zoo.layers.linear import Adapter, Linear
from zoo.models.registry import is_zoo_model
from zoo.sharding.resolve import place
from zoo.sharding.variables import assign_initial, declared, layout_of, matching, settle, values, variables

M = TypeVar("M", bound=nnx.Module)

ATTRIBUTE = "lora"


@dataclasses.dataclass(frozen=True)
class LoRA:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ()

    @classmethod
    def of(cls, rank: int, alpha: float | None = None, targets: str | Iterable[str] = ()) -> "LoRA":
        rank = check_int("LoRA's rank", rank)
        check_number("LoRA's alpha", alpha := 2.0 * rank if alpha is None else alpha)
        return cls(rank, float(alpha), (targets,) if isinstance(targets, str) else tuple(targets or ()))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def lora(model: M, rank: int, *, alpha: float | None = None, targets: str | Iterable[str] = (), seed: int = 0) -> M:
    """Freeze `model`, add adapters to its linear layers in place, and return it. Its outputs start unchanged.

    An adapter's product is scaled by `alpha / rank`, 2 by default. `targets` are patterns for the layers' paths.
    """
    check_seed(seed)
    attach(model, LoRA.of(rank, alpha, targets))
    initialize_adapters(model, seed)
    return model


def lora_of(model: Any) -> LoRA | None:
    found = getattr(model, ATTRIBUTE, None)
    return found if isinstance(found, LoRA) else None


def attach(model: Any, settings: LoRA) -> None:
    """Add adapters that are placed, but still abstract."""
    layout, ours = layout_of(model), is_zoo_model(model)
    if getattr(model, ATTRIBUTE, None) is not None:
        raise ZooError("This model has adapters already. To add others, export it first, which merges them.")
    layers = {"/".join(map(str, keys)): m for keys, m in nnx.iter_modules(model) if type(m) in (Linear, nnx.Linear)}
    layers = {path: layer for path, layer in layers.items() if not ours or path.startswith("blocks/")}
    if not layers:
        raise ZooError(f"{type(model).__name__} has no zoo.layers.Linear or nnx.Linear to adapt.")
    chosen = matching(settings.targets, layers, "linear layer") if settings.targets else set(layers)
    for path, param in variables(model, nnx.Param).items():
        param.set_metadata(frozen=not (ours and re.match("head/(kernel|bias)", path)))  # a Mixer's classes may be new
    for path in chosen:
        _adapt(layers[path], layout.params[f"{path}/kernel".lstrip("/")], settings)
    for param in variables(model, nnx.LoRAParam).values():
        if param.get_metadata("layout", None) is None:
            settle(param, layout, place(declared(param), layout.rules, layout.mesh.shape, layout.zero))
    setattr(model, ATTRIBUTE, settings)


def initialize_adapters(model: Any, seed: int) -> None:
    """`down` is random and `up` is zero. Those that have their values stay."""
    adapters = variables(model, nnx.LoRAParam)
    like = {path: x for path, x in values(model, nnx.LoRAParam).items() if isinstance(x, jax.ShapeDtypeStruct)}
    stds = {path: std for path in like if (std := adapters[path].get_metadata("std", None)) is not None}

    def init() -> dict[str, jax.Array]:
        keys = {path: jax.random.fold_in(jax.random.key(seed), zlib.crc32(path.encode()) >> 1) for path in stds}
        return {
            path: std * jax.random.normal(keys[path], like[path].shape) if std else jnp.zeros(like[path].shape)
            for path, std in stds.items()
        }

    assign_initial(model, init, {path: like[path] for path in stds})


def adapter_of(paths: Container[str], kernel: str) -> tuple[str, str] | None:
    """The paths of the two factors that belong to a kernel of the zoo's."""
    down, up = (f"{kernel.removesuffix('kernel')}adapter/{name}/kernel" for name in ("down", "up"))
    return (down, up) if down in paths else None


class AdaptedLinear(nnx.Linear):
    lora_a: nnx.LoRAParam
    lora_b: nnx.LoRAParam
    scale: float

    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        y = super().__call__(inputs, *args, **kwargs)
        return y + (self.scale * (inputs @ self.lora_a[...] @ self.lora_b[...])).astype(y.dtype)


def _adapt(layer: Any, kernel: Any, settings: LoRA) -> None:
    ours = isinstance(layer, Linear)
    dims = list(zip(kernel.axes, kernel.shape, strict=True))
    start = kernel.axes.count("layers") if ours else len(dims) - 2
    stop = start + (layer.input_rank if ours else 1)
    stack, inputs, outputs, rank = dims[:start], dims[start:stop], dims[stop:], [("rank", settings.rank)]

    def factor(dims: list[tuple[str | None, int]], std: float) -> nnx.LoRAParam:
        axes, shape = zip(*stack, *dims, strict=True)
        abstract = jax.ShapeDtypeStruct(shape, jnp.float32)
        return nnx.LoRAParam(abstract, out_sharding=axes, eager_sharding=False, gathered_in_layer=ours, std=std)

    down, up = factor(inputs + rank, (3 * math.prod(n for _, n in inputs)) ** -0.5), factor(rank + outputs, 0.0)
    if ours:
        layer.adapter = nnx.data(Adapter(down, up, layer.input_rank, settings.scale))
    else:
        layer.__class__ = AdaptedLinear
        layer.lora_a, layer.lora_b, layer.scale = down, up, settings.scale
