"""Two hosts read 10 billion tokens from a stand-in bucket on 127.0.0.1: how soon they start, and what they fetch."""

import argparse
import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

import stores

SHARDS = 100
SHARD_TOKENS = 10**8
SEQ_LEN = 1024
BATCH = 64
HOSTS = 2
FIRST_BATCH_S = 5
MOST_FETCHED = 1.5


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def host(index: int, port: int, sources: list[str], steps: int) -> None:
    import jax

    import zoo

    jax.distributed.initialize(f"127.0.0.1:{port}", HOSTS, index, cluster_detection_method="deactivate")
    layout = zoo.layout_of(zoo.load("gpt-nano", layers=1, width=4))
    text = zoo.data.text
    idle = megabytes("VmRSS")
    start = time.perf_counter()
    busy = time.process_time()
    batches = text(sources, layout, seq_len=SEQ_LEN, batch_size=BATCH)
    jax.block_until_ready(next(batches))
    first = time.perf_counter()
    busy = time.process_time() - busy
    for _ in itertools.islice(batches, steps - 1):
        pass
    rate = (steps - 1) * BATCH // HOSTS * SEQ_LEN / (time.perf_counter() - first)
    batches.close()
    print(json.dumps({"first": first - start, "busy": busy, "rate": rate, "memory": megabytes("VmHWM") - idle}))


def measure(scheme: str, mixed: bool, steps: int) -> bool:
    """Each host has a server of its own, which counts the bytes that it sends."""
    sources = ["*/*.bin"] if not mixed else ["web:0.7", "code:0.3"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        hosts = []
        for index in range(HOSTS):
            store = stack.enter_context(stores.serve(scratch))
            for shard in range(SHARDS):
                store.put(
                    f"{'web' if shard % 2 else 'code'}/{shard}.bin", stores.Sparse(SHARD_TOKENS, shard * SHARD_TOKENS)
                )
            job = json.dumps([index, port, [f"{scheme}://bucket/{source}" for source in sources], steps])
            env = {**os.environ, **store.env, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "ZOO_CACHE": scratch}
            process = subprocess.Popen([sys.executable, __file__, "--host", job], env=env, stdout=subprocess.PIPE)
            stack.callback(process.kill)
            hosts.append((store, process))
        passed = True
        for index, (store, process) in enumerate(hosts):
            found = json.loads(process.communicate()[0].splitlines()[-1])
            ratio = store.fetched() / (steps * BATCH // HOSTS * SEQ_LEN * 2)
            print(
                f"{scheme}, host {index}: first batch in {found['first']:.1f} s ({found['busy']:.1f} s of CPU); "
                f"fetched {ratio:.2f} times the bytes used, in {len(store.sent):,} requests; "
                f"{found['rate'] / 1e6:.1f} million tokens/s; {found['memory']:.0f} MB above idle"
            )
            passed &= found["first"] <= FIRST_BATCH_S and ratio <= MOST_FETCHED
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--mix", action="store_true", help="read it as two sources, with the weights 0.7 and 0.3")
    parser.add_argument("--tiny", action="store_true", help="a few steps, with no target, to see that it runs")
    parser.add_argument("--host", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.host:
        host(*json.loads(args.host))
    elif args.tiny:
        measure("gs", args.mix, 4)
    else:
        results = [measure(scheme, args.mix, args.steps) for scheme in ("gs", "s3")]
        sys.exit(None if all(results) else f"Missed {FIRST_BATCH_S} s or {MOST_FETCHED} times.")
