"""What `zoo.initialize` asks of JAX in each kind of job. Nothing here opens a socket."""

import os
import socket
import sys

import jax
import pytest

import zoo
from zoo.runtime import detection

SLURM = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NODEID": "1"}


@pytest.fixture
def join(monkeypatch, tmp_path):
    """Call `initialize` on a machine with these device files and variables, and give the arguments that JAX got."""

    def join(*arguments, files=(), **env):
        calls = []
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", env)
            patch.setattr(detection, "SYSTEM", tmp_path)
            patch.setattr(socket, "socket", None)
            patch.setattr(sys, "excepthook", sys.excepthook)
            patch.setattr(type(jax.config), "values", {"jax_platforms": None})
            patch.setattr(jax.config, "update", lambda *_: None)
            patch.setattr(jax.distributed, "initialize", lambda **settings: calls.append(settings))
            zoo.initialize(*arguments)
        return calls[0] if calls else None

    return join


GPUS = {f"dev/nvidia{index}": "" for index in (*range(8), "ctl")}
TPUS = {"dev/accel0": "", "sys/bus/pci/devices/a/vendor": "0x1ae0\n"}


def slurm(per_node, task):
    numbers = {"SLURM_STEP_NUM_TASKS": 2 * per_node, "SLURM_PROCID": per_node + task, "SLURM_LOCALID": task}
    return {**SLURM, "SLURM_STEP_TASKS_PER_NODE": f"{per_node}(x2)", **{k: str(n) for k, n in numbers.items()}}


@pytest.mark.parametrize(
    "machine",
    [
        {},
        {"files": GPUS},
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_PROCID": "0"},  # a batch script, outside srun
        {"KUBERNETES_SERVICE_HOST": "127.0.0.1"},
        {"files": {"dev/vfio/0": "", "sys/bus/pci/devices/a/vendor": "0x8086"}},
        {"files": TPUS, "TPU_WORKER_HOSTNAMES": "localhost"},
    ],
)
def test_a_lone_process_looks_for_no_cluster(join, machine):
    assert join(**machine) is None


def test_a_tpu_pod_is_left_to_jax(join):
    assert join(files=TPUS, TPU_WORKER_HOSTNAMES="a,b") == {"heartbeat_timeout_seconds": 45}


@pytest.mark.parametrize(("per_node", "task", "gpus"), [(1, 0, []), (8, 5, [5]), (2, 1, [4, 5, 6, 7])])
def test_slurm_uses_every_gpu_with_a_process_a_host_or_a_gpu(join, per_node, task, gpus):
    settings = join(files=GPUS, **slurm(per_node, task))
    assert (settings["num_processes"], settings["process_id"]) == (2 * per_node, per_node + task)
    assert (settings["local_device_ids"], settings["cluster_detection_method"]) == (gpus, "slurm")


def test_gpus_that_slurm_has_dealt_out_are_all_used(join):
    assert join(files=GPUS, CUDA_VISIBLE_DEVICES="5", **slurm(8, 5))["local_device_ids"] == []
    with pytest.raises(zoo.ZooError, match="3 processes cannot share this host's 8 GPUs"):
        join(files=GPUS, **slurm(3, 0))


def test_open_mpi_gives_the_ranks_and_version_5_needs_a_coordinator(join):
    ranks = {"SIZE": "16", "RANK": "9", "LOCAL_SIZE": "8", "LOCAL_RANK": "1"}
    env = {f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()}
    assert join(files=GPUS, OMPI_MCA_orte_hnp_uri="x", **env)["cluster_detection_method"] == "ompi"
    settings = join("127.0.0.1:9", files=GPUS, **env)
    assert (settings["process_id"], settings["local_device_ids"]) == (9, [1])
    with pytest.raises(zoo.ZooError, match="Add --coordinator"):
        join(**env)


def test_explicit_flags_turn_detection_off(join):
    settings = join("127.0.0.1:9", 2, 1)
    assert (settings["cluster_detection_method"], settings["coordinator_bind_address"]) == ("deactivate", "127.0.0.1:9")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["127.0.0.1:9"], "give all of"),
        (["127.0.0.1:9", 2, 2], "no id 2"),
        (["127.0.0.1", 2, 0], "host and a free port"),
    ],
)
def test_bad_flags_are_refused_before_any_wait(join, arguments, message):
    with pytest.raises(zoo.ZooError, match=message):
        join(*arguments)
