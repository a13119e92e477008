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


def cluster(hosts, per_host, process_per_gpu=False):
    return [Device(i, i if process_per_gpu else i // per_host, i // per_host) for i in range(hosts * per_host)]


def mesh_for(preset, devices):
    return resolve.resolve(preset, {"w": Tensor((64, 64), ("embed", "mlp"), (64, 64))}, devices=devices).mesh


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
        (Preset(ici={"dp": 4}, dcn={"fsdp": 4}), {"dp": 4, "fsdp": 4}, {"fsdp"}),
    ],
)
def test_every_device_is_used_and_only_the_dcn_axes_leave_a_host(preset, sizes, crossing, process_per_gpu):
    devices = cluster(4, 4, process_per_gpu)
    mesh = mesh_for(preset, devices)
    assert set(mesh.devices.flat) == set(devices)
    assert {axis: size for axis, size in mesh.shape.items() if size > 1} == sizes
    host = np.vectorize(lambda device: device.slice_index)(mesh.devices)
    assert {axis for dim, axis in enumerate(mesh.axis_names) if np.ptp(host, axis=dim).any()} == crossing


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
