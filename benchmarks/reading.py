"""How fast token files are opened and batched, and how fast and in how much memory text is tokenized."""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grain
import jax
import numpy as np
import tokenizers

import zoo

SEQ_LEN = 1024
BATCH = 64
ROUNDS = 7


def peak() -> float:
    """In MB, since the last call."""
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes) / 1000


def seconds(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def compare(units: float, ours, theirs, name: str) -> None:
    pairs = [(seconds(ours), seconds(theirs)) for _ in range(1 + ROUNDS)][1:]
    rates = [units / statistics.median(side) / 1e6 for side in zip(*pairs, strict=True)]
    ratio = statistics.median(other / own for own, other in pairs)
    print(f"million tokens/s: zoo {rates[0]:.2f}, {name} {rates[1]:.2f}; ratio {ratio:.2f}")


def layout():
    return zoo.layout_of(zoo.load("gpt-nano", layers=1, width=4, vocab_size=50257))


def huge(folder: Path, scale: float) -> None:
    with open(folder / "a.bin", "wb") as file:
        file.truncate(2 * int(scale * 10**10))
    text = zoo.data.text
    where = layout()
    _ = peak()
    idle = peak()
    for step in (0, 10**6):
        start = time.perf_counter()
        batches = text(folder / "a.bin", where, seq_len=SEQ_LEN, batch_size=BATCH)
        batches.set_state({**batches.get_state(), "step": step})
        jax.block_until_ready(next(batches))
        print(f"step {step:,}: {time.perf_counter() - start:.2f} s, {peak() - idle:.0f} MB above idle")


def batching(folder: Path, scale: float) -> None:
    np.random.default_rng(0).integers(50257, size=int(scale * 10**8), dtype="<u2").tofile(folder / "a.bin")
    ids = np.asarray(np.memmap(folder / "a.bin", "<u2", "r"))
    count = int(scale * 300)
    windows = grain.MapDataset.range((len(ids) - 1) // SEQ_LEN).shuffle(0).repeat()
    rows = windows.map(lambda i: ids[i * SEQ_LEN : (i + 1) * SEQ_LEN + 1].astype(np.int32)).batch(BATCH)
    bare = iter(rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))
    ours = zoo.data.text(folder / "a.bin", layout(), seq_len=SEQ_LEN, batch_size=BATCH)

    def drain(batches):
        return lambda: all(x is not None for x in itertools.islice(batches, count))

    compare(count * BATCH * SEQ_LEN, drain(ours), drain(bare), "bare Grain")


def write_documents(text: Path, file: Path, copies: int) -> list[str]:
    content = text.read_text()
    documents = [content[start : start + 4000] for start in range(0, len(content), 4000)]
    with file.open("w") as out:
        for _ in range(copies):
            out.writelines(json.dumps({"text": document}) + "\n" for document in documents)
    return documents * copies


def preparing(folder: Path, scale: float, text: Path) -> None:
    documents = write_documents(text, folder / "a.jsonl", 8)
    tokenizer = zoo.data.Tokenizer.load("gpt2")
    engine = tokenizers.Tokenizer.from_str(tokenizer.definition)
    outs = (folder / str(n) for n in itertools.count())

    def ours():
        return zoo.data.prepare(folder / "a.jsonl", next(outs), tokenizer)

    compare(ours()["tokens"], ours, lambda: engine.encode_batch_fast(documents), "encode_batch_fast")
    for copies in (10, 100) if scale == 1 else (1,):
        write_documents(text, folder / "b.jsonl", copies)
        subprocess.run([sys.executable, __file__, "once", folder / "b.jsonl"], check=True)


def once(folder: Path, scale: float, file: Path) -> None:
    prepare = zoo.data.prepare
    tokenizer = zoo.data.Tokenizer.load("gpt2")
    spent = seconds(lambda: prepare(file, folder / "out", tokenizer))
    print(f"{file.stat().st_size / 1e6:.0f} MB: {spent:.1f} s, peak {peak():.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["huge", "batching", "preparing", "once"])
    parser.add_argument("text", nargs="*", type=Path, help="for `preparing`: a text file of about 1 MB")
    parser.add_argument("--tiny", action="store_true", help="a hundredth of the size, to see that it runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        globals()[args.what](Path(scratch), 0.01 if args.tiny else 1, *args.text)
