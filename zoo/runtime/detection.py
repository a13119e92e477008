"""Which job this process is part of, told from its environment and device files. Nothing here uses the network."""

import dataclasses
import os
import re
from pathlib import Path

from zoo.errors import ZooError

SYSTEM = Path("/")
GOOGLE = "0x1ae0"  # as a PCI vendor


@dataclasses.dataclass(frozen=True)
class Job:
    """`launcher` is JAX's name for it. `neighbours` counts the processes on this host, and `local_id` is among them."""

    launcher: str
    processes: int
    process_id: int
    neighbours: int
    local_id: int

    def gpus(self) -> list[int]:
        """This process's share of the visible GPUs; empty for all of them.

        JAX would give each process one, and so leave seven of eight idle where there is one process a host.
        """
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        count = len(list(SYSTEM.glob("dev/nvidia[0-9]*")) if visible is None else re.findall(r"[^,\s]+", visible))
        dealt_out = self.launcher == "slurm" and (
            "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
        )
        if self.neighbours == 1 or count < self.neighbours or dealt_out:
            return []
        if count % self.neighbours:
            raise ZooError(
                f"{self.neighbours} processes cannot share this host's {count} GPUs evenly. "
                "Start one process a host, or one a GPU."
            )
        each = count // self.neighbours
        return list(range(self.local_id * each, (self.local_id + 1) * each))


def find_job() -> Job | None:
    """The Open MPI or Slurm job step. A batch script's own shell is not one: only `srun` starts a process a task."""
    env = os.environ
    try:
        if "OMPI_COMM_WORLD_SIZE" in env:  # first, because mpirun often runs inside a Slurm job
            names = ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")
            return Job("ompi", *(int(env[f"OMPI_COMM_WORLD_{name}"]) for name in names))
        if "SLURM_STEP_NODELIST" in env:
            tasks = int(env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"])
            return Job("slurm", tasks, int(env["SLURM_PROCID"]), _slurm_neighbours(tasks), int(env["SLURM_LOCALID"]))
    except (KeyError, ValueError, IndexError) as error:
        raise ZooError(f"The Slurm or Open MPI variables of this process are incomplete ({error!r}).") from None
    return None


def _slurm_neighbours(tasks: int) -> int:
    """Slurm spells tasks per node like "8(x3),4"."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if not groups:
        return -(-tasks // int(os.environ.get("SLURM_STEP_NUM_NODES", tasks)))
    return [int(count) for count, nodes in groups for _ in range(int(nodes or 1))][int(os.environ["SLURM_NODEID"])]


def in_tpu_pod() -> bool:
    """Whether this host has TPUs and may have peers. Only then may JAX ask the cloud's metadata server for them."""
    env = os.environ
    chips = any(SYSTEM.glob("dev/accel[0-9]*")) or any(SYSTEM.glob("dev/vfio/[0-9]*"))
    if not chips or GOOGLE not in (file.read_text().strip() for file in SYSTEM.glob("sys/bus/pci/devices/*/vendor")):
        return False
    if int(env.get("MEGASCALE_NUM_SLICES") or 1) > 1:
        return True
    if workers := env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES"):
        return "," in workers
    return "TPU_SKIP_MDS_QUERY" not in env
