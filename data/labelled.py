"""Labelled images: class folders, shards and .npz files, and batches of them."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data import class_folders, image_hashes, image_shards, pictures  # pictures asks for Pillow, if it is missing
from zoo.data.augmenting import Augmentation
from zoo.data.batches import Batches, check_request
from zoo.data.finding import Paths
from zoo.data.image_arrays import read_npz
from zoo.data.image_labels import Labels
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
    """`held_out` marks the `items` of the validation split, and no other item is a copy of one of those.

    `note` says what was guessed. `emptied` are the classes whose training images all were copies, and are left out.
    """

    name: str
    items: Images
    hashes: np.ndarray
    labelling: Labels
    held_out: np.ndarray
    places: Mapping[str, Sequence[str]]  # of "train" and "val"
    passed_over: Sequence[str] = ()
    note: str = ""
    emptied: Sequence[str] = ()

    @property
    def labels(self) -> np.ndarray:
        return self.labelling.numbers

    @property
    def classes(self) -> tuple[str, ...]:
        return self.labelling.classes

    @classmethod
    def open(cls, source: Paths, split_by_name: bool = True, field: str | None = None) -> "ImageSet":
        listed: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
        if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
            raise ZooError("Images come from a folder of class folders, from shards, or from an .npz file. No mix.")
        paths, notes = zip(*map(on_disk, listed), strict=True)
        found = cls._at(some(list(map(str, listed))), paths, split_by_name, field)
        found = found._without_copies_of(found.hashes[found.held_out])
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
        pixels, ids = read_npz(path)
        hashes = image_hashes.of_pixels(pixels)
        labels = Labels.of(ids.tolist())
        return cls(
            str(path), pixels, hashes, labels, image_hashes.held_out(hashes, labels.numbers), {"train": [path.name]}
        )

    @classmethod
    def _of_folders(cls, path: Path, split_by_name: bool) -> "ImageSet":
        found = class_folders.find(path, split_by_name)
        groups = [*found.training.values(), *found.validation.values()]
        in_groups = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        names = (*found.training, *found.validation)
        labels = Labels(in_groups, names).among(tuple(found.training), f"The validation split of {path}")
        hashes = image_hashes.of_files(groups)
        held_out = in_groups >= len(found.training) if found.validation else image_hashes.held_out(hashes, in_groups)
        files = [file for group in groups for file in group]
        image_shards.check_not_outweighed(path, files, found.other_files)
        return cls(str(path), InFiles.of(files), hashes, labels, held_out, found.places, found.passed_over)

    @classmethod
    def _of_shards(cls, name: str, shards: Sequence[Path], split_by_name: bool, field: str | None) -> "ImageSet":
        found = image_shards.read(name, shards, split_by_name, field)
        files = found.files
        held_out = found.held_out if files.held_out else image_hashes.held_out(found.hashes, found.labels.numbers)
        return cls(
            name, found.images, found.hashes, found.labels, held_out, files.names(), files.passed_over, found.note
        )

    def apart_from(self, validation: "ImageSet") -> "ImageSet":
        """Without the images of `validation` and their copies, and without a validation split of its own."""
        if np.array_equal(np.unique(self.hashes), np.unique(validation.hashes)):
            raise AllHeldOutError(f"All of {self.name} is validation data too, so nothing is left to train on.")
        training = self._only(~self.held_out, "validation images") if self.places.get("val") else self
        nothing_held_out = np.zeros(len(training.labels), bool)
        training = dataclasses.replace(training, held_out=nothing_held_out, places={"train": training.places["train"]})
        training = training._without_copies_of(validation.hashes)
        if not len(training.labels):
            raise ZooError(
                f"All training images of {self.name} are also in {validation.name}, so nothing is left to train on. "
                "Name other images in --val-data, or leave it out."
            )
        return training

    def _without_copies_of(self, validating: np.ndarray) -> "ImageSet":
        """Without the training images that have one of these hashes."""
        is_copy = ~self.held_out & image_hashes.is_among(self.hashes, validating)
        emptied = np.setdiff1d(self.labels[is_copy], self.labels[~self.held_out & ~is_copy])
        rest = self._only(~is_copy, "training images that also validate")
        return dataclasses.replace(rest, emptied=[*self.emptied, *(self.classes[label] for label in emptied)])

    def _only(self, kept: np.ndarray, what_is_not: str) -> "ImageSet":
        if kept.all():
            return self
        items = self.items[kept] if isinstance(self.items, np.ndarray) else self.items.only(kept)
        held_out = self.held_out[kept]
        places = self.places
        if isinstance(self.items, InShards):  # there the places are the shards
            shards = self.items.places["shard"]
            names = dict(zip(np.unique(shards[~self.held_out]), places["train"], strict=True))
            places = {**places, "train": [names[shard] for shard in np.unique(shards[kept & ~self.held_out])]}
        return dataclasses.replace(
            self,
            items=items,
            hashes=self.hashes[kept],
            labelling=self.labelling.only(kept),
            held_out=held_out,
            places=places,
            passed_over=[f"{what_is_not} ({(~kept).sum():,})", *self.passed_over],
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
        return f"{size}, {'about a tenth' if split == 'val' else 'the rest'} of {some(self.places['train'])}"

    def with_classes(self, classes: Sequence[str]) -> "ImageSet":
        """Labelled by place in `classes`, as a validation set that lacks some of the training set's must be."""
        return dataclasses.replace(self, labelling=self.labelling.among(classes, self.name))

    def for_head(self, size: int, names: Sequence[str] | None = None) -> "ImageSet":
        """Labelled for a model whose head stays as it is, with `size` outputs and perhaps their `names`."""
        return dataclasses.replace(self, labelling=self.labelling.for_head(size, names, self.name))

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
    classes: Sequence[str] | None = None,
    processes: int = 0,
    crop_area: float = pictures.LEAST_AREA,
    randaugment: float = 0.0,
    mixup: float = 0.0,
    label_smoothing: float = 0.0,
    stochastic_depth: float = 0.0,
) -> Batches:
    """Global batches of uint8 `inputs` and integer `targets`, from class folders, shards or an .npz file.

    `split` and `repeat` are as in `text`; "val" is the `val` folder beside a `train` folder, or else about a tenth of
    the images. `image_size`, `resize` and `crop_share` default to the fields of the model's config. `field` names a
    shard's label. With the `classes` of other batches, the labels are numbered as theirs are.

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
    if classes is not None:
        found = found.with_classes(classes)
    elif found is not source:
        found = found.for_head(layout.lengths.get("classes", 0))
    chosen = _checked(found, layout, split, batch_size, repeat)
    look = Look(crop, flip, **{**layout.resizing, **asked})
    rows = ImageRows(found.items, chosen, found.labels[chosen], int(image_size), look)
    identity = {"corpus": found.fingerprint(chosen), "image_size": rows.size}
    identity |= {name: value for name, value in vars(look).items() if (name, value) not in USUAL_LOOK.items()}
    if repeat:
        outputs = layout.lengths.get("classes", len(found.classes))
        layers = layout.lengths.get("layers", 0)
        fast = not isinstance(found.items, np.ndarray)
        rows = TrainingRows(
            **vars(rows), seed=seed, augmentation=augmentation, classes=outputs, layers=layers, fast=fast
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
    if split != "val" and repeat and found.emptied:
        raise ZooError(
            f"In {found.name}, every training image of the class {found.emptied[0]!r} also validates, so the class "
            "would not be trained. Give it images of its own, or take it out of the validation data."
        )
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
    if not len(chosen) and (distinct := len(np.unique(found.hashes))) < len(found.hashes):
        raise ZooError(
            f"The split {split!r} of {found.name} is empty: its {len(found.hashes)} images are copies of only "
            f"{distinct}, and copies stay in one split. Use more images that differ."
        )
    if len(chosen) < (batch_size if repeat else 1):
        raise ZooError(
            f"{found.name} is too small: the split {split!r} has {len(chosen)} of its {len(found.labels)} images, for "
            f"batches of {batch_size}. Use more images or a smaller batch."
        )
    return chosen
