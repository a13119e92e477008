"""From a preset and a model's abstract shapes to a checked layout. Nothing is allocated here."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from zoo.errors import ZooError, unknown
from zoo.sharding import presets
from zoo.sharding.layout import Axes, Layout, Placement, Tensor, divisors, to_spec
from zoo.sharding.mesh import adopt_mesh, build_mesh, count_granules, hardware_name
from zoo.sharding.presets import PRESETS, RULES, Preset

PresetLike = str | Preset | Mesh | Sequence[tuple[str, Any]]
Rules = Mapping[str, str | None]


def resolve(
    preset: PresetLike,
    tensors: Mapping[str, Tensor],
    *,
    devices: Sequence[Any] | None = None,
    dtype: Any = None,
    selector: str | None = None,
) -> Layout:
    pool = _check_devices(devices)
    while isinstance(preset, list | tuple):
        preset = presets.select(preset, hardware_name(pool) if selector is None else selector)
    if isinstance(preset, Mesh):
        if devices is not None and set(pool) != set(preset.devices.flat):
            raise ZooError("devices= differs from the devices of the mesh. Leave it out: the mesh has its own.")
        mesh = adopt_mesh(preset)
        preset = Preset(name=presets.spell(mesh.shape))
        per_granule = mesh.size // count_granules(list(mesh.devices.flat))
    else:
        granules = count_granules(pool)
        per_granule = len(pool) // granules
        preset = _explicit(preset, tensors, granules, per_granule)
        ici = presets.fill(preset.ici, per_granule, "devices in a granule")
        mesh = build_mesh(ici, presets.fill(preset.dcn, granules, "granules"), pool)
    rules = {**RULES, **preset.rules}
    for path, tensor in tensors.items():
        _check_axes(path, tensor, rules)
    _check_tp(mesh.shape.get("tp", 1), tensors, rules, per_granule)
    params = {path: _place(tensor, rules, mesh.shape, preset.zero) for path, tensor in tensors.items()}
    return Layout(preset.name, mesh, preset.zero, _compute_type(dtype, mesh.devices.flat[0].platform), params)


def _check_devices(devices: Sequence[Any] | None) -> list[Any]:
    if devices is None:
        return list(jax.devices())
    pool = list(np.ravel(np.asarray(devices, dtype=object)))
    if not pool or not all(hasattr(device, "platform") for device in pool) or len(set(pool)) < len(pool):
        raise ZooError(f"devices must be a list of distinct JAX devices, like jax.devices()[:4]; found {devices!r}.")
    return pool


def _compute_type(dtype: Any, platform: str) -> np.dtype:
    if dtype is None:
        dtype = "float32" if platform == "cpu" else "bfloat16"
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in ("float32", "bfloat16"):  # float16 would need loss scaling
        raise unknown("compute type", name, ("float32", "bfloat16"))
    return jnp.dtype(name)


def _explicit(preset: Any, tensors: Mapping[str, Tensor], granules: int, per_granule: int) -> Preset:
    if isinstance(preset, Preset):
        return preset
    if not isinstance(preset, str):
        raise ZooError(f"A preset is a name, a string of sizes, a Preset, a Mesh or a list of rules; found {preset!r}.")
    if "=" in preset:
        return presets.from_sizes(preset, granules, per_granule)
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS, "Sizes work too, like 'fsdp=4,tp=2'.")
    named = PRESETS[preset]
    tp = max(size for size in _tp_sizes(tensors, RULES, per_granule) if size <= named.max_tp)
    return Preset({named.inside: -1, "tp": tp}, {named.across: -1}, named.zero, name=preset)


def _tp_lengths(tensor: Tensor, rules: Rules) -> list[int]:
    return [length for length, axis in zip(tensor.shape, tensor.axes, strict=True) if rules.get(axis or "") == "tp"]


def _tp_sizes(tensors: Mapping[str, Tensor], rules: Rules, per_granule: int) -> Sequence[int]:
    """The sizes of tp that the model and the devices allow. With nothing to split, tp would only repeat work."""
    lengths = [length for tensor in tensors.values() for length in _tp_lengths(tensor, rules)]
    return divisors(math.gcd(per_granule, *lengths)) if lengths else [1]


def _check_axes(path: str, tensor: Tensor, rules: Rules) -> None:
    if len(tensor.axes) != len(tensor.shape):
        raise ZooError(f"{path} has shape {tensor.shape} but the logical axes {tensor.axes}. Name one per dimension.")
    for axis in tensor.axes:
        if axis is not None and axis not in rules:
            raise unknown(f"logical axis of {path}:", axis, rules, "Preset(rules=...) adds new ones.")
    if len(_tp_lengths(tensor, rules)) > 1:
        raise ZooError(f"Two logical axes of {path}, {tensor.axes}, collide on tp. Only one can be split over it.")


def _check_tp(tp: int, tensors: Mapping[str, Tensor], rules: Rules, per_granule: int) -> None:
    for path, tensor in tensors.items():
        for length in _tp_lengths(tensor, rules):
            if length % tp:
                spec = tuple("tp" if rules.get(axis or "") == "tp" else None for axis in tensor.axes)
                raise ZooError(
                    f"tp={tp} does not divide the {length} {tensor.axes[spec.index('tp')]} of {path} "
                    f"(shape {tensor.shape}, spec {spec}). Sizes of tp that work on these devices: "
                    f"{', '.join(map(str, _tp_sizes(tensors, rules, per_granule)))}. The preset 'tp' takes the largest."
                )


def _place(tensor: Tensor, rules: Rules, sizes: Mapping[str, int], zero: int) -> Placement:
    targets = [rules.get(axis or "") for axis in tensor.axes]
    cuts: list[Axes] = [("tp",) if target == "tp" and sizes.get("tp", 1) > 1 else () for target in targets]
    # Never across layers: each layer is gathered, and its gradient scattered, on its own.
    dims = sorted(
        (dim for dim, axis in enumerate(tensor.axes) if axis != "layers"),
        key=lambda dim: (targets[dim] != "fsdp", -tensor.shape[dim]),
    )
    replicated = []

    def cut(axis: str) -> None:
        if sizes.get(axis, 1) == 1:
            return
        for dim in dims:
            if tensor.shape[dim] % math.prod(sizes[a] for a in (*cuts[dim], axis)) == 0:
                cuts[dim] += (axis,)
                return
        replicated.append(axis)

    compute = to_spec(cuts)
    cut("fsdp")
    storage = to_spec(cuts)
    if zero:
        cut("dp")
    update = to_spec(cuts)
    storage = update if zero == 3 else storage
    return Placement(tensor.shape, tensor.axes, tensor.unpadded, storage, compute, update, tuple(replicated))
