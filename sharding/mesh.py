"""Devices, granules and hybrid ICI/DCN meshes."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from zoo.errors import ZooError, check_int
from zoo.runtime.collective_order import order_cpu_collectives
from zoo.runtime.roster import host_of
from zoo.sharding.presets import AXES, check_sizes


def simulate(devices: int) -> None:
    """Run this process on `devices` CPU devices. Call it before anything else uses JAX."""
    check_int("The number of simulated devices", devices)
    try:
        jax.config.update("jax_num_cpu_devices", devices)
        jax.config.update("jax_platforms", "cpu")
    except RuntimeError:
        raise ZooError("JAX has started already. Call zoo.simulate before anything else uses it.") from None


def check_devices(devices: Sequence[Any] | None) -> list[Any]:
    if devices is None:
        return list(jax.devices())
    pool = list(np.ravel(np.asarray(devices, dtype=object)))
    if not pool or not all(hasattr(device, "platform") for device in pool) or len(set(pool)) < len(pool):
        raise ZooError(f"devices must be a list of distinct JAX devices, like jax.devices()[:4]; found {devices!r}.")
    return pool


def hardware_name(devices: Sequence[Any]) -> str:
    """What preset rules are matched against, such as "gpu NVIDIA H100 80GB HBM3 x8"."""
    return " ".join(dict.fromkeys((devices[0].platform, devices[0].device_kind, f"x{len(devices)}")))


def _granule(device: Any) -> int:
    """The TPU slice or NVLink domain that the device is in. A lone TPU slice may have no number."""
    if device.platform == "tpu":
        return getattr(device, "slice_index", None) or 0
    if device.platform != "cpu":
        for name in ("partition_index", "slice_index"):  # XLA's new name for it, and its old one
            if getattr(device, name, None) is not None:
                return getattr(device, name)
    return device.process_index


def granules(devices: Sequence[Any]) -> list[list[Any]]:
    """The devices in groups of one size, each with fast links inside.

    A job may have unequal parts of several NVLink racks. Then its hosts serve, with those of one rack side by side.
    """
    groups = _grouped(devices, _granule)
    if len(set(map(len, groups))) > 1 and devices[0].platform == "gpu":
        groups = _grouped(devices, lambda device: (_granule(device), host_of(device.process_index)))
    if len(set(map(len, groups))) > 1:
        raise ZooError(
            f"The granules (slices or hosts) have unequal numbers of devices: {list(map(len, groups))}. "
            "Give each the same number, or in Python pass devices= with the same number from each."
        )
    return groups


def _grouped(devices: Sequence[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    return [list(group) for _, group in itertools.groupby(sorted(devices, key=key), key)]


def count_granules(devices: Sequence[Any]) -> int:
    return len(granules(devices))


def build_mesh(ici: Mapping[str, int], dcn: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    """As JAX's `create_hybrid_device_mesh` does, but that knows only processes and `slice_index` as granules."""
    inside = [ici[axis] for axis in AXES]
    groups = granules(devices)
    blocks = np.empty(len(groups), object)
    for index, group in enumerate(groups):
        blocks[index] = mesh_utils.create_device_mesh(inside, group, allow_split_physical_axes=True)
    return _auto_mesh(np.block(blocks.reshape([dcn[axis] for axis in AXES]).tolist()), AXES)


def adopt_mesh(mesh: Mesh) -> Mesh:
    """The user's mesh, checked, with the automatic axis types that the layers are written for."""
    check_sizes(mesh.shape)
    crossed = granules_along(mesh)
    if crossed.get("tp", 1) > 1:
        raise ZooError("In this mesh tp crosses granules, over the slow network. Keep each tp group in one granule.")
    for axis, traffic in {"ep": "tokens to their experts", "cp": "keys and values around its ring"}.items():
        if crossed.get(axis, 1) > 1:
            warnings.warn(
                f"In this mesh {axis} crosses {crossed[axis]} granules (slices or hosts), so every layer sends "
                f"{traffic} over DCN, the slow network between them. For speed, keep each {axis} group in one granule.",
                stacklevel=2,
            )
    return _auto_mesh(mesh.devices, mesh.axis_names)


def granule_grid(mesh: Mesh) -> np.ndarray:
    return np.vectorize(_granule, otypes=[int])(mesh.devices)


def on_tpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "tpu"


@functools.lru_cache(maxsize=64)
def rectangle(mesh: Mesh, axes: tuple[str, ...]) -> np.ndarray | None:
    """If the devices along `axes` fill a rectangle of more than 8 TPU chips: their indices, in its shape."""
    line = mesh.devices[tuple(slice(None) if axis in axes else 0 for axis in mesh.axis_names)]
    order = [axis for axis in mesh.axis_names if axis in axes]
    line = line.transpose([order.index(axis) for axis in axes]).ravel()
    if len(line) <= 8:
        return None
    places = np.array([device.coords for device in line])
    sides = [side for side in (len(set(column)) for column in places.T) if side > 1]
    if len(sides) != 2 or math.prod(sides) != len(line) or len(set(map(tuple, places))) < len(line):
        return None
    return np.lexsort(places.T[::-1]).reshape(sides)


def granules_along(mesh: Mesh) -> dict[str, int]:
    """For each mesh axis, the most granules that one line of devices along it touches."""
    granule = granule_grid(mesh)
    return {
        axis: max(len(set(line)) for line in np.moveaxis(granule, index, -1).reshape(-1, mesh.shape[axis]))
        for index, axis in enumerate(mesh.axis_names)
    }


def _auto_mesh(grid: np.ndarray, names: Sequence[str]) -> Mesh:
    if grid.size > 1 and grid.flat[0].platform == "cpu":
        order_cpu_collectives()
    return Mesh(grid, tuple(names), axis_types=(AxisType.Auto,) * len(names))
