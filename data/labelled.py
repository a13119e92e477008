"""Labelled images: class folders, shards and .npz files, and batches of them."""

import dataclasses
import hashlib
import math
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data import class_folders, image_shards, pictures  # pictures asks for Pillow, if it is missing
from zoo.data.augmenting import Augmentation
from zoo.data.batches import Batches, check_request
from zoo.data.finding import Paths
from zoo.data.image_rows import ImageRows, Look, TrainingRows
from zoo.data.image_stores import Images, InFiles, InShards, content
from zoo.data.remote.addresses import is_local, on_disk
from zoo.data.workers import usable_cores
from zoo.errors import AllHeldOutError, ZooError, check_int, counted, some, unknown
from zoo.sharding.layout import Layout

MOST_THREADS = 16
SAMPLES = 64
MOST_CLASSES_NAMED = 20
USUAL_LOOK = {"resize": "crop", "crop_share": 1.0}  # which a saved position need not state


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """`held_out` marks the `items` of the validation split. `note` says what was guessed."""

    name: str
    items: Images
    labels: np.ndarray
    classes: tuple[str, ...]
    held_out: np.ndarray
    places: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # of "train" and "val"
    passed_over: Sequence[str] = ()
    note: str = ""

    @classmethod
    def open(cls, source: Paths, split_by_name: bool = True, field: str | None = None) -> "ImageSet":
        listed: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
        if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
            raise ZooError("Images come from a folder of class folders, from shards, or from an .npz file. No mix.")
        paths, notes = zip(*map(on_disk, listed), strict=True)
        found = cls._at(some(list(map(str, listed))), paths, split_by_name, field)
        return dataclasses.replace(found, note="; ".join(filter(None, [*notes, found.note])))

    @classmethod
    def _at(cls, name: str, paths: Sequence[Path], split_by_name: bool, field: str | None) -> "ImageSet":
        shards = image_shards.find(paths)
        path = paths[0]
        if shards:
            return cls._of_shards(name, shards, split_by_name, field)
        if path.is_dir():
            found = cls._of_folders(path, split_by_name)
            return found if is_local(name) else dataclasses.replace(found, name=name)
        pixels, labels = _read_npz(path)
        classes = tuple(map(str, range(labels.max() + 1)))
        return cls(str(path), pixels, labels, classes, _every_tenth(labels), {"train": [path.name]})

    @classmethod
    def _of_folders(cls, path: Path, split_by_name: bool) -> "ImageSet":
        found = class_folders.find(path, split_by_name)
        classes = tuple(found.training)
        parts = (found.training, found.validation)
        files = [(file, name, index) for index, part in enumerate(parts) for name in part for file in part[name]]
        labels = _numbered([name for _, name, _ in files], classes, f"The validation split of {path}")
        held_out = np.array([index == 1 for *_, index in files]) if found.validation else _every_tenth(labels)
        items = InFiles.of([file for file, *_ in files])
        return cls(str(path), items, labels, classes, held_out, found.places, found.passed_over)

    @classmethod
    def _of_shards(cls, name: str, shards: Sequence[Path], split_by_name: bool, field: str | None) -> "ImageSet":
        found = image_shards.read(name, shards, split_by_name, field)
        files = found.files
        held_out = found.held_out if files.held_out else _every_tenth(found.labels)
        return cls(
            name,
            found.images,
            found.labels,
            found.classes,
            held_out,
            files.names(),
            files.passed_over,
            found.note,
        )

    def apart_from(self, validation: "ImageSet") -> "ImageSet":
        """Without the images of `validation`, and without a validation split of its own."""
        nothing_left = AllHeldOutError(f"All of {self.name} is validation data too, so nothing is left to train on.")
        if isinstance(self.items, np.ndarray):
            if isinstance(validation.items, np.ndarray) and Path(self.name).samefile(validation.name):
                raise nothing_left
            return self
        kept = ~self.held_out if self.places.get("val") else np.ones(len(self.labels), bool)
        if not isinstance(validation.items, np.ndarray):
            theirs = set(validation.items.origins())
            kept &= [origin not in theirs for origin in self.items.origins()]
        if not kept.any():
            raise nothing_left
        if kept.all():
            return self
        places = self.places["train"]
        if isinstance(self.items, InShards):  # there the places are the shards
            places = [places[shard] for shard in np.unique(self.items.places["shard"][kept])]
        return dataclasses.replace(
            self,
            items=self.items.only(kept),
            labels=self.labels[kept],
            held_out=np.zeros(kept.sum(), bool),
            places={"train": places},
            passed_over=[counted((~kept).sum(), "validation images"), *self.passed_over],
        )

    def chosen(self, split: str) -> np.ndarray:
        return np.flatnonzero((self.held_out == (split == "val")) | (split == "all"))

    def describe(self) -> str:
        size = f"{self.name}, {counted(len(self.labels), 'images')} in {len(self.classes):,} classes"
        others = f"passed over: {some(self.passed_over)}" if self.passed_over else ""
        return "; ".join(filter(None, [f"{size}: {some(self.classes, MOST_CLASSES_NAMED)}", self.note, others]))

    def describe_split(self, split: str) -> str:
        size = counted(len(self.chosen(split)), "images")
        if split == "all":
            return f"{size} from {some([place for places in self.places.values() for place in places])}"
        if self.places.get("val"):
            return f"{size} from {some(self.places[split])}"
        return f"{size}, {'every tenth' if split == 'val' else 'the rest'} of {some(self.places['train'])}"

    def with_classes(self, classes: Sequence[str]) -> "ImageSet":
        """Labelled by place in `classes`, as a validation set that lacks some of the training set's must be."""
        if tuple(classes) == self.classes:  # two may have one name
            return self
        labels = _numbered([self.classes[label] for label in self.labels], classes, self.name)
        return dataclasses.replace(self, labels=labels, classes=tuple(classes))

    def fingerprint(self, chosen: np.ndarray) -> str:
        """The count, and a hash of the labels and of evenly spaced images."""
        digest = hashlib.sha256(self.labels[chosen].astype("<i4").tobytes())
        for index in chosen[:: max(1, len(chosen) // SAMPLES)]:
            digest.update(content(self.items[index]))
        return f"{len(chosen)} images, {digest.hexdigest()[:16]}"


def images(
    source: Paths | ImageSet,
    layout: Layout,
    *,
    batch_size: int,
    image_size: int | None = None,
    split: str = "train",
    seed: int = 0,
    crop: bool = True,
    flip: bool = True,
    repeat: bool | None = None,
    resize: str | None = None,
    crop_share: float | None = None,
    split_by_name: bool = True,
    field: str | None = None,
    processes: int = 0,
    crop_area: float = pictures.LEAST_AREA,
    randaugment: float = 0.0,
    mixup: float = 0.0,
    label_smoothing: float = 0.0,
    stochastic_depth: float = 0.0,
) -> Batches:
    """Global batches of uint8 `inputs` and integer `targets`, from class folders, shards or an .npz file.

    `split` and `repeat` are as in `text`; "val" is the `val` folder beside a `train` folder, or else every
    tenth image. `image_size`, `resize` and `crop_share` default to the fields of the model's config. `field` names a
    shard's label.

    Only repeating batches are cropped, flipped and augmented, and read by `processes` in place of threads. With `mixup`
    or `label_smoothing` their `targets` are probabilities, and with `stochastic_depth` they have `layer_scales`.
    """
    check_request(layout, batch_size, split)
    if resize not in (None, *pictures.RESIZES):
        raise unknown("resize", resize, pictures.RESIZES)
    if crop_share is not None and not 0 < crop_share <= 1:
        raise ZooError(f"crop_share must be above 0 and at most 1, not {crop_share!r}.")
    if image_size is None:
        if not {"patches", "pixels"} <= set(layout.lengths):
            raise ZooError("This model's layout does not tell the size of its images. Pass image_size=.")
        image_size = math.isqrt(layout.lengths["patches"]) * math.isqrt(layout.lengths["pixels"] // 3)
    check_int("image_size", image_size)
    repeat = split != "val" if repeat is None else repeat
    asked = {name: value for name, value in {"resize": resize, "crop_share": crop_share}.items() if value is not None}
    augmentation = Augmentation(crop_area, randaugment, mixup, label_smoothing, stochastic_depth)
    check_int("processes", processes, least=0)
    if stochastic_depth and layout.lengths.get("layers", 0) < 2:
        raise ZooError("stochastic_depth needs a model with a stack of two layers or more.")
    found = source if isinstance(source, ImageSet) else ImageSet.open(source, split_by_name, field)
    chosen = _checked(found, layout, split, batch_size, repeat)
    look = Look(crop, flip, **{**layout.resizing, **asked})
    rows = ImageRows(found.items, chosen, found.labels[chosen], int(image_size), look)
    identity = {"corpus": found.fingerprint(chosen), "image_size": rows.size}
    identity |= {name: value for name, value in vars(look).items() if (name, value) not in USUAL_LOOK.items()}
    if repeat:
        classes = layout.lengths.get("classes", len(found.classes))
        layers = layout.lengths.get("layers", 0)
        fast = not isinstance(found.items, np.ndarray)
        rows = TrainingRows(
            **vars(rows), seed=seed, augmentation=augmentation, classes=classes, layers=layers, fast=fast
        )
        identity |= augmentation.stated() | ({"decoding": "fast"} if fast else {})
    return Batches(
        [len(chosen)],
        rows,
        layout,
        batch_size,
        seed if repeat else None,
        identity,
        classes=found.classes,
        threads=min(MOST_THREADS, usable_cores()),
        processes=processes if repeat else 0,
        paired=repeat and mixup > 0,
        unstated=[name for name in (*USUAL_LOOK, *vars(augmentation), "decoding") if name not in identity],
    )


def _checked(found: ImageSet, layout: Layout, split: str, batch_size: int, repeat: bool) -> np.ndarray:
    """The split's images, if the model can take them."""
    if repeat and found.labels.min() == found.labels.max():
        raise ZooError(
            f"{found.name} has only the class {found.classes[found.labels[0]]!r}, so there is nothing to tell apart. "
            "Give each class a folder or a label of its own."
        )
    if len(found.classes) > layout.lengths.get("classes", math.inf):
        raise ZooError(
            f"{found.name} has {len(found.classes)} classes, and the model {layout.lengths['classes']}. "
            f"Load it with classes={len(found.classes)}."
        )
    chosen = found.chosen(split)
    if len(chosen) < (batch_size if repeat else 1):
        raise ZooError(
            f"{found.name} is too small: the split {split!r} has {len(chosen)} of its {len(found.labels)} images, for "
            f"batches of {batch_size}. Use more images or a smaller batch."
        )
    return chosen


def _every_tenth(labels: np.ndarray) -> np.ndarray:
    """Counted class by class, so that each class is held out in proportion however the data is ordered."""
    return np.argsort(np.argsort(labels, kind="stable")) % 10 == 9


def _numbered(names: Sequence[str], classes: Sequence[str], where: str) -> np.ndarray:
    number = {name: index for index, name in enumerate(classes)}
    if strangers := sorted(set(names) - set(number)):
        raise ZooError(f"{where} has the class {strangers[0]!r}, which the training images lack.")
    return np.array([number[name] for name in names])


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise ZooError(
            f"{path} is not a whole .npz file. Image data is a folder of class folders, an .npz file, or shards in "
            "tar, Parquet or ArrayRecord."
        )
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
