"""Meshes over stand-in devices, for clusters that the tests do not have."""

import dataclasses

import numpy as np
import pytest

import zoo
from zoo.sharding import Preset, resolve
from zoo.sharding.layout import Tensor
from zoo.sharding.mesh import count_granules


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    slice_index: int | None
    platform: str = "gpu"
    device_kind: str = "stand-in"
    client: None = None
    coords: tuple = ()
    core_on_chip: int = 0


def cluster(hosts, per_host, process_per_gpu=False):
    return [Device(i, i if process_per_gpu else i // per_host, i // per_host) for i in range(hosts * per_host)]


def pod(slices):
    """Slices of 4 x 4 v5e chips, four to a host."""
    chips = [(s, x, y) for s in range(slices) for y in range(4) for x in range(4)]
    return [
        Device(i, 4 * s + x // 2 + y // 2 * 2, s, "tpu", "TPU v5 lite", coords=(x, y, 0))
        for i, (s, x, y) in enumerate(chips)
    ]


def crossing_axes(mesh, attribute):
    where = np.vectorize(lambda device: getattr(device, attribute))(mesh.devices)
    return {axis for dim, axis in enumerate(mesh.axis_names) if np.ptp(where, axis=dim).any()}


def mesh_for(preset, devices):
    shape = (4, 64, 64, 8)
    return resolve.resolve(
        preset,
        {"w": Tensor(shape, ("layers", "embed", "heads", "head_dim"), shape, pipelined=True, ring=True)},
        devices=devices,
    ).mesh


@pytest.mark.parametrize("process_per_gpu", [False, True])
@pytest.mark.parametrize(
    ("preset", "sizes", "crossing"),
    [
        ("ddp", {"dp": 16}, {"dp"}),
        ("fsdp", {"fsdp": 16}, {"fsdp"}),
        ("hsdp", {"dp": 4, "fsdp": 4}, {"dp"}),
        ("tp", {"dp": 4, "tp": 4}, {"dp"}),
        ("hybrid", {"dp": 4, "fsdp": 2, "tp": 2}, {"dp"}),
        ("dp=2,fsdp=4,tp=2", {"dp": 2, "fsdp": 4, "tp": 2}, {"dp", "fsdp"}),
        ("cp=4,dp=4", {"dp": 4, "cp": 4}, {"dp"}),
        ("pp=4,fsdp=4", {"pp": 4, "fsdp": 4}, {"pp"}),
        (Preset(ici={"dp": 4}, dcn={"fsdp": 4}), {"dp": 4, "fsdp": 4}, {"fsdp"}),
    ],
)
def test_every_device_is_used_and_only_the_dcn_axes_leave_a_host(preset, sizes, crossing, process_per_gpu):
    devices = cluster(4, 4, process_per_gpu)
    mesh = mesh_for(preset, devices)
    assert set(mesh.devices.flat) == set(devices)
    assert {axis: size for axis, size in mesh.shape.items() if size > 1} == sizes
    assert crossing_axes(mesh, "slice_index") == crossing


@pytest.mark.parametrize(
    ("slices", "preset", "sizes", "crossing"),
    [
        (1, "hsdp", {"fsdp": 16}, set()),
        (1, "fsdp=2,tp=8", {"fsdp": 2, "tp": 8}, set()),
        (2, "hsdp", {"dp": 2, "fsdp": 16}, {"dp"}),
        (4, "hybrid", {"dp": 4, "fsdp": 8, "tp": 2}, {"dp"}),
    ],
)
def test_a_tpu_slice_spans_hosts_and_only_the_dcn_axes_leave_it(slices, preset, sizes, crossing):
    mesh = mesh_for(preset, pod(slices))
    assert set(mesh.devices.flat) == set(pod(slices))
    assert {axis: size for axis, size in mesh.shape.items() if size > 1} == sizes
    assert crossing_axes(mesh, "slice_index") == crossing
    assert crossing_axes(mesh, "process_index") > crossing


def test_tp_never_crosses_granules():
    with pytest.raises(zoo.ZooError, match="tp that divides 4"):
        mesh_for("tp=8", cluster(2, 4))
    with pytest.raises(zoo.ZooError, match="tp cannot cross"):
        Preset(dcn={"tp": 2})


def test_unequal_granules_are_refused():
    with pytest.raises(zoo.ZooError, match="unequal"):
        mesh_for("fsdp", cluster(2, 4)[:-1])


def test_a_lone_tpu_slice_is_one_granule_over_many_hosts_and_a_cpu_process_is_its_own():
    assert count_granules([Device(i, i // 4, None, "tpu") for i in range(16)]) == 1
    assert count_granules([Device(i, i // 4, 0, "cpu") for i in range(16)]) == 4
