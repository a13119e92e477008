"""Labelled images: class folders and .npz files, and batches of them."""

import dataclasses
import functools
import hashlib
import math
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data import pictures
from zoo.data.batch import Batch
from zoo.data.batches import Batches, check_request
from zoo.data.finding import holds_a_run
from zoo.errors import ZooError, check_int, unknown
from zoo.files import PathLike
from zoo.sharding.layout import Layout

VALIDATION_FOLDERS = ("val", "valid", "validation", "test")
MOST_THREADS = 16
SAMPLES = 64


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """`items` are paths or pixel arrays. `held_out` marks those of the validation split."""

    name: str
    items: Any
    labels: np.ndarray
    classes: tuple[str, ...]
    held_out: np.ndarray

    @classmethod
    def open(cls, source: "PathLike | ImageSet") -> "ImageSet":
        if isinstance(source, ImageSet):
            return source
        path = Path(source).expanduser()
        if not path.exists():
            raise ZooError(f"The image data {source} does not exist.")
        if path.is_file():
            pixels, labels = _read_npz(path)
            return cls(str(path), pixels, labels, tuple(map(str, range(labels.max() + 1))), _every_tenth(labels))
        inside = {folder.name.lower(): folder for folder in _visible(path) if folder.is_dir()}
        val = next((inside[name] for name in VALIDATION_FOLDERS if name in inside), None)
        parts = [_read_folders(folder) for folder in ([inside["train"], val] if "train" in inside and val else [path])]
        classes = tuple(parts[0])
        files = [(file, name, index) for index, part in enumerate(parts) for name in part for file in part[name]]
        labels = _numbered([name for _, name, _ in files], classes, str(val))
        held_out = np.array([index == 1 for *_, index in files]) if len(parts) > 1 else _every_tenth(labels)
        return cls(str(path), [file for file, *_ in files], labels, classes, held_out)

    def with_classes(self, classes: Sequence[str]) -> "ImageSet":
        """Labelled by place in `classes`, as a validation set that lacks some of the training set's must be."""
        labels = _numbered([self.classes[label] for label in self.labels], classes, self.name)
        return dataclasses.replace(self, labels=labels, classes=tuple(classes))

    def fingerprint(self, chosen: np.ndarray) -> str:
        """The count, and a hash of the labels and of evenly spaced images."""
        digest = hashlib.sha256(self.labels[chosen].astype("<i4").tobytes())
        for index in chosen[:: max(1, len(chosen) // SAMPLES)]:
            item = self.items[index]
            digest.update(item.tobytes() if isinstance(item, np.ndarray) else item.read_bytes())
        return f"{len(chosen)} images, {digest.hexdigest()[:16]}"


def images(
    source: PathLike | ImageSet,
    layout: Layout,
    *,
    batch_size: int,
    image_size: int | None = None,
    split: str = "train",
    seed: int = 0,
    crop: bool = True,
    flip: bool = True,
    repeat: bool | None = None,
    resize: str = "crop",
) -> Batches:
    """Global batches of uint8 `inputs` and integer `targets`, from class folders or an .npz file.

    `split` and `repeat` are as in `text`; "val" is the `val` folder beside a `train` folder, or else every tenth
    image. Only repeating batches are cropped and flipped. `image_size` defaults to the model's own. `resize` is
    the field of the model's config.
    """
    check_request(layout, batch_size, split)
    if resize not in pictures.RESIZES:
        raise unknown("resize", resize, pictures.RESIZES)
    if image_size is None:
        if not {"patches", "pixels"} <= set(layout.lengths):
            raise ZooError("This model's layout does not tell the size of its images. Pass image_size=.")
        image_size = math.isqrt(layout.lengths["patches"]) * math.isqrt(layout.lengths["pixels"] // 3)
    check_int("image_size", image_size)
    found = ImageSet.open(source)
    if len(found.classes) > layout.lengths.get("classes", math.inf):
        raise ZooError(
            f"{found.name} has {len(found.classes)} classes, and the model {layout.lengths['classes']}. "
            f"Load it with classes={len(found.classes)}."
        )
    chosen = np.flatnonzero((found.held_out == (split == "val")) | (split == "all"))
    repeat = split != "val" if repeat is None else repeat
    if len(chosen) < (batch_size if repeat else 1):
        raise ZooError(
            f"{found.name} is too small: the split {split!r} has {len(chosen)} of its {len(found.labels)} images, for "
            f"batches of {batch_size}. Use more images or a smaller batch."
        )
    order = seed if repeat else None
    collate = functools.partial(_collate, found, chosen, image_size, order, crop, flip, resize)
    identity = {"corpus": found.fingerprint(chosen), "image_size": int(image_size), "crop": crop, "flip": flip}
    if resize != "crop":
        identity["resize"] = resize
    threads = min(MOST_THREADS, os.cpu_count() or 1)
    return Batches([len(chosen)], collate, layout, batch_size, order, identity, classes=found.classes, threads=threads)


def _collate(
    found: ImageSet,
    chosen: np.ndarray,
    size: int,
    seed: int | None,
    crop: bool,
    flip: bool,
    resize: str,
    records: np.ndarray,
    places: list[int],
) -> Batch:
    pixels = np.zeros((len(records), size, size, 3), np.uint8)
    for row in np.flatnonzero(records >= 0):
        rng = None if seed is None else np.random.default_rng([seed, places[row]])
        image = pictures.decode(found.items[chosen[records[row]]])
        pixels[row] = pictures.square(image, size, rng, crop, flip, resize)
    batch = {"inputs": pixels, "targets": found.labels[chosen[records]].astype(np.int32)}
    return {**batch, "weights": (records >= 0).astype(np.float32)} if seed is None else batch


def _every_tenth(labels: np.ndarray) -> np.ndarray:
    """Counted class by class, so that each class is held out in proportion however the data is ordered."""
    return np.argsort(np.argsort(labels, kind="stable")) % 10 == 9


def _numbered(names: Sequence[str], classes: Sequence[str], where: str) -> np.ndarray:
    number = {name: index for index, name in enumerate(classes)}
    if strangers := sorted(set(names) - set(number)):
        raise ZooError(f"{where} has the class {strangers[0]!r}, which the training images lack.")
    return np.array([number[name] for name in names])


def _visible(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return [path for path in paths if path.suffix.lower() in pictures.SUFFIXES or not holds_a_run(path)]


def _pictures_in(folder: Path) -> list[Path]:
    found = (_pictures_in(path) if path.is_dir() else [path] for path in _visible(folder))
    return [path for paths in found for path in paths if path.suffix.lower() in pictures.SUFFIXES]


def _read_folders(root: Path) -> dict[str, list[Path]]:
    classes = {folder.name: files for folder in _visible(root) if folder.is_dir() and (files := _pictures_in(folder))}
    if not classes:
        raise ZooError(f"{root} holds no class folders with images. Lay them out as {root}/CLASS/IMAGE.png.")
    if [name.lower() for name in classes] == ["train"]:
        return _read_folders(root / next(iter(classes)))
    return classes


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise ZooError(f"{path} is not a whole .npz file. Image data is a folder of class folders, or an .npz file.")
    try:
        with np.load(path, allow_pickle=False) as file:
            if not {"images", "labels"} <= set(file):
                raise ZooError(f"{path} must hold the arrays `images` and `labels`; it has: {', '.join(file)}.")
            pixels = file["images"]
            labels = file["labels"]
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ZooError(f"Cannot read {path}: {error}") from None
    if not pixels.size or not (pixels.ndim == 3 or (pixels.ndim == 4 and pixels.shape[3] in (1, 3, 4))):
        raise ZooError(f"`images` in {path} has shape {pixels.shape}, not [count, height, width] or [..., 1, 3 or 4].")
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if (
        labels.shape != pixels.shape[:1]
        or labels.dtype.kind not in "iu"
        or not 0 <= labels.min() <= labels.max() < 2**20
    ):
        raise ZooError(f"`labels` in {path} must be a class number for each image; found {labels.dtype}{labels.shape}.")
    if pixels.dtype != np.uint8:
        kind = pixels.dtype.kind
        if kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
            pixels = np.rint(pixels * 255)
        elif kind not in "fiu" or not 0 <= pixels.min() <= pixels.max() <= 255:
            raise ZooError(f"`images` in {path} must lie between 0 and 255, or be floats between 0 and 1.")
        pixels = pixels.astype(np.uint8)
    return pixels[..., 0] if pixels.shape[3:] == (1,) else pixels, labels.astype(np.int64)
