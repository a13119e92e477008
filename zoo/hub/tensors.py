"""Named tensors in safetensors or .npz files. A tensor is mapped rather than read, so a shard costs only its size."""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from zoo.data.formats.tokens import npy_header
from zoo.errors import ZooError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TYPES = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype(ml_dtypes.bfloat16)}
SHARD_BYTES = 5 * 10**9


@dataclasses.dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], np.ndarray]


def read_json(file: Path) -> dict:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ZooError(f"Cannot read {file}: {error}.") from None
    if not isinstance(content, dict):
        raise ZooError(f"{file} must hold a JSON object, not a {type(content).__name__}.")
    return content


def weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) and Path(x).name == x for x in places.values()):
        raise ZooError(f"{folder / INDEX} needs a weight_map from tensors to files in its own folder.")
    return sorted(set(places.values()))


def open_files(files: Iterable[Path]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for file in files:
        if not file.is_file():
            raise ZooError(f"The weight file {file} is missing.")
        own = (_open_npz if file.suffix.lower() == ".npz" else _open_safetensors)(file)
        if twice := own.keys() & found.keys():
            raise ZooError(f"{min(twice)} is in {file} and in another of the model's files.")
        found |= own
    return found


def _open_safetensors(file: Path) -> dict[str, Stored]:
    with file.open("rb") as raw:
        try:
            with safetensors.safe_open(file, "numpy"):  # it checks the header against the file, but hides the offsets
                start = 8 + int.from_bytes(raw.read(8), "little")
        except safetensors.SafetensorError as error:
            pointer = raw.read(24).startswith(b"version https://git-lfs")
            what = "a Git LFS pointer; run `git lfs pull`" if pointer else f"truncated, or not safetensors ({error})"
            raise ZooError(f"{file} is {what}.") from None
        header = json.loads(raw.read(start - 8))
    found = {}
    for name, about in header.items():
        if name != "__metadata__":
            dtype, shape = TYPES.get(about["dtype"]), tuple(about["shape"])
            load = partial(np.memmap, file, dtype, "r", start + about["data_offsets"][0], shape)
            found[name] = Stored(shape, about["dtype"] if dtype is None else dtype.name, load)
    return found


def _open_npz(file: Path) -> dict[str, Stored]:
    def load(name: str) -> np.ndarray:
        try:
            with np.load(file, allow_pickle=False) as arrays:
                return arrays[name]
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ZooError(f"Cannot read {name} in {file}: {error}") from None

    found = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                with archive.open(member) as raw:
                    shape, dtype = npy_header(raw)
                name = member.removesuffix(".npy")
                found[name] = Stored(shape, dtype.name, partial(load, name))
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ZooError(f"{file} is truncated, or not an .npz file of arrays ({error}).") from None
    return found


def write_files(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """One file, or several and an index. Only one file's tensors are in memory at a time."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    size = total = 0

    def flush() -> None:
        safetensors.numpy.save_file(held, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, array in tensors:
        if held and size + array.nbytes > SHARD_BYTES:
            flush()
            size = 0
        held[name] = np.ascontiguousarray(array)
        size, total = size + array.nbytes, total + array.nbytes
    flush()
    count = len(shards)
    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else [SINGLE]
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)
    if count > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))
