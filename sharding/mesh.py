"""Devices, granules and hybrid ICI/DCN meshes."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from zoo.errors import ZooError, check_int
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


def _by_process(device: Any) -> bool:
    """TPU slices and NVLink domains have a `slice_index`, except that a lone TPU slice may lack it."""
    return device.platform == "cpu" or (device.platform != "tpu" and getattr(device, "slice_index", None) is None)


def _granule(device: Any) -> int:
    return device.process_index if _by_process(device) else getattr(device, "slice_index", 0)


def count_granules(devices: Sequence[Any]) -> int:
    sizes = collections.Counter(map(_granule, devices))
    if len(set(sizes.values())) > 1:
        raise ZooError(
            f"The granules (slices or hosts) have unequal numbers of devices: {dict(sizes)}. "
            "Pass devices= with the same number from each."
        )
    return len(sizes)


def build_mesh(ici: Mapping[str, int], dcn: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    inside = [ici[axis] for axis in AXES]
    across = [dcn[axis] for axis in AXES]
    if max(across) == 1:
        grid = mesh_utils.create_device_mesh(inside, devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_hybrid_device_mesh(
            inside, across, devices, process_is_granule=_by_process(devices[0]), allow_split_physical_axes=True
        )
    return _auto_mesh(grid, AXES)


def adopt_mesh(mesh: Mesh) -> Mesh:
    """The user's mesh, checked, with the automatic axis types that the layers are written for."""
    check_sizes(mesh.shape)
    if granules_along(mesh).get("tp", 1) > 1:
        raise ZooError("In this mesh tp crosses granules, over the slow network. Keep each tp group in one granule.")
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
    return Mesh(grid, tuple(names), axis_types=(AxisType.Auto,) * len(names))
