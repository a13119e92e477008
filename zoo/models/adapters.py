"""LoRA: a model's weights are frozen, and each adapted matrix gains the product of two thin ones."""

import dataclasses
import math
import zlib
from collections.abc import Container, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from zoo.errors import ZooError, check_int, check_number, check_seed
from zoo.layers.linear import Adapter, Linear
from zoo.models.base import Model
from zoo.models.provenance import provenance_of
from zoo.sharding.layout import Placement
from zoo.sharding.patterns import Layers, matching, upgraded
from zoo.sharding.resolve import place
from zoo.sharding.traits import Role, Traits, traits_of, update_traits
from zoo.sharding.variables import assign_initial, declared, layout_of, settle, values, variables

M = TypeVar("M", bound=nnx.Module)

ATTRIBUTE = "lora"
VERSION = 2  # of the stored settings. In the first, which has no number, a target's `blocks` was one stack.


@dataclasses.dataclass(frozen=True)
class LoRA:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ()

    @classmethod
    def of(cls, rank: int, alpha: float | None = None, targets: str | Iterable[str] = ()) -> "LoRA":
        rank = check_int("LoRA's rank", rank)
        alpha = 2.0 * rank if alpha is None else alpha
        check_number("LoRA's alpha", alpha)
        return cls(rank, float(alpha), (targets,) if isinstance(targets, str) else tuple(targets or ()))

    @classmethod
    def of_checkpoint(cls, meta: Mapping[str, Any]) -> "LoRA | None":
        stored = meta["lora"]
        if not stored:
            return None
        targets = stored["targets"] if "version" in stored else upgraded(stored["targets"], meta["shapes"]["weights"])
        return cls.of(stored["rank"], stored["alpha"], targets)

    def to_store(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "version": VERSION}

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def lora(model: M, rank: int, *, alpha: float | None = None, targets: str | Iterable[str] = (), seed: int = 0) -> M:
    """Freeze `model`, add adapters to its linear layers in place, and return it. Its outputs start unchanged.

    An adapter's product is scaled by `alpha / rank`, 2 by default. `targets` are patterns for the layers' paths,
    like "query" or "blocks/-4:/mlp". Parameters that a warm start made new are not frozen.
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
    layout = layout_of(model)
    if getattr(model, ATTRIBUTE, None) is not None:
        raise ZooError("This model has adapters already. To add others, export it first, which merges them.")
    linear = {"/".join(map(str, keys)): m for keys, m in nnx.iter_modules(model) if type(m) in (Linear, nnx.Linear)}
    kernels = {path: layout.params[f"{path}/kernel".lstrip("/")] for path in linear}
    if isinstance(model, Model):  # not its stem or heads
        kernels = {path: kernel for path, kernel in kernels.items() if path.partition("/")[0] in model.stacks}
    if not kernels:
        raise ZooError(f"{type(model).__name__} has no zoo.layers.Linear or nnx.Linear to adapt.")
    depths = {path: kernel.depth for path, kernel in kernels.items()}
    whole = {path: param.depth for path, param in layout.params.items()}
    chosen = matching(settings.targets, depths, "linear layer", whole) if settings.targets else dict.fromkeys(kernels)
    untrained = {*provenance_of(model).new, *(model.class_head if isinstance(model, Model) else ())}
    for path, param in variables(model, nnx.Param).items():
        update_traits(param, frozen=path not in untrained)
    for path, layers in chosen.items():
        _adapt(linear[path], kernels[path], settings, layers)
    for path, param in variables(model, nnx.LoRAParam).items():
        if param.get_metadata("layout", None) is None:
            settle(param, layout, place(declared(path, param), layout.rules, layout.mesh.shape, layout.zero))
    setattr(model, ATTRIBUTE, settings)


def initialize_adapters(model: Any, seed: int) -> None:
    """`down` is random and `up` is zero. Those that have their values stay.

    In a layer that was not picked both are zero, so that neither ever gets a gradient.
    """
    traits = {path: traits_of(param) for path, param in variables(model, nnx.LoRAParam).items()}
    like = {
        path: x
        for path, x in values(model, nnx.LoRAParam).items()
        if isinstance(x, jax.ShapeDtypeStruct) and traits[path].adapter_std is not None
    }

    def initial(path: str) -> jax.Array:
        std = traits[path].adapter_std
        layers = traits[path].adapter_layers
        zeros = jnp.zeros(like[path].shape)
        if not std:
            return zeros
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(path.encode()) >> 1)
        random = std * jax.random.normal(key, zeros.shape)
        return random if layers is None else zeros.at[np.array(layers)].set(random[np.array(layers)])

    assign_initial(model, lambda: {path: initial(path) for path in like}, like)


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


def _adapt(layer: Any, kernel: Placement, settings: LoRA, layers: Layers) -> None:
    ours = isinstance(layer, Linear)
    dims = list(zip(kernel.axes, kernel.shape, strict=True))
    start = kernel.axes.count("layers") if ours else len(dims) - 2
    stop = start + (layer.input_rank if ours else 1)
    stack = dims[:start]
    inputs = dims[start:stop]
    outputs = dims[stop:]
    rank = [("rank", settings.rank)]

    def factor(dims: list[tuple[str | None, int]], std: float) -> nnx.LoRAParam:
        axes, shape = zip(*stack, *dims, strict=True)
        abstract = jax.ShapeDtypeStruct(shape, jnp.float32)
        traits = Traits(
            Role.ADAPTER, gathered_in_layer=ours, pipelined=kernel.pipelined, adapter_std=std, adapter_layers=layers
        )
        return nnx.LoRAParam(abstract, out_sharding=axes, eager_sharding=False, traits=traits)

    down = factor(inputs + rank, (3 * math.prod(n for _, n in inputs)) ** -0.5)
    up = factor(rank + outputs, 0.0)
    if ours:
        layer.adapter = nnx.data(Adapter(down, up, layer.input_rank, settings.scale))
    else:
        layer.__class__ = AdaptedLinear
        layer.lora_a = down
        layer.lora_b = up
        layer.scale = settings.scale
