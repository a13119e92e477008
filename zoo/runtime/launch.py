"""`zoo.initialize`: joining the other processes of a job, and leaving them promptly after a failure."""

import contextlib
import os
import re
import sys
import threading
from typing import Any

import jax

from zoo.errors import ZooError, check_int
from zoo.runtime.detection import find_job, in_tpu_pod

HEARTBEAT_TIMEOUT_S = 45
PARTING_S = 10


def initialize(coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None) -> None:
    """Join the job's other processes. Call it before anything else uses JAX; a lone process it leaves as it is.

    `coordinator` is process 0's "host:port". On a TPU pod, or under Slurm or Open MPI, no argument is needed.
    """
    if jax.distributed.is_initialized():
        return
    settings = _settings(coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS"), num_processes, process_id)
    if settings is None:
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM, in every command
    if jax.config.values["jax_platforms"] == "cpu":
        # On CPU only process 0 finds its programs in a cache. From jax 0.12, one that was loaded does not pair its
        # collectives with those of one that was compiled, and the job hangs.
        jax.config.update("jax_enable_compilation_cache", False)
    try:
        jax.distributed.initialize(**settings, heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_S)
    except (RuntimeError, ValueError) as error:
        raise ZooError(f"Could not join the other processes: {error}") from None
    report = sys.excepthook

    def report_and_leave(*error: Any) -> None:
        report(*error)
        leave_soon(1)

    sys.excepthook = report_and_leave


def leave_soon(status: int) -> None:
    """Bound the exit of a process that has failed. JAX would wait five minutes for peers that are waiting for it."""
    if jax.distributed.is_initialized():
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread once it is shutting down
            timer = threading.Timer(PARTING_S, os._exit, [status])
            timer.daemon = True
            timer.start()


def _settings(coordinator: str | None, count: int | None, index: int | None) -> dict[str, Any] | None:
    job = find_job()
    if coordinator is None and count is None and index is None:
        if "tpu" in (jax.config.values["jax_platforms"] or "tpu") and in_tpu_pod():
            return {}
        if job is None or job.processes == 1:
            return None
    if job:
        count = job.processes if count is None else count
        index = job.process_id if index is None else index
    if coordinator is None and job and job.launcher == "ompi" and "OMPI_MCA_orte_hnp_uri" not in os.environ:
        raise ZooError("Open MPI 5 does not say where rank 0 runs. Add --coordinator HOST:PORT, naming its host.")
    if count is None or index is None or (coordinator is None and job is None):
        raise ZooError("Outside Slurm and Open MPI, give all of --coordinator, --num-processes and --process-id.")
    count = check_int("The number of processes", count)
    index = check_int("The process id", index, least=0)
    if index >= count:
        raise ZooError(f"Process ids count from 0, so {count} processes have no id {index}.")
    if coordinator is not None and not re.fullmatch(r"[^\s/]+:\d{1,5}", str(coordinator)):
        raise ZooError(f"The coordinator is process 0's host and a free port, like node1:1234; found {coordinator!r}.")
    loopback = str(coordinator).startswith(("127.", "localhost:", "[::1]"))
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if loopback else None,
        "num_processes": count,
        "process_id": index,
        "local_device_ids": job.gpus() if job and "JAX_LOCAL_DEVICE_IDS" not in os.environ else None,
        "cluster_detection_method": job.launcher if job and coordinator is None else "deactivate",
    }
