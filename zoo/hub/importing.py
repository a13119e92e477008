"""Another library's weights, read shard by shard into ours."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.checkpoints.folders import STEPS
from zoo.checkpoints.reader import check_shapes, weight_shapes
from zoo.cluster.lockstep import spans_hosts, together
from zoo.data.tokenizer import Tokenizer
from zoo.download import TOKENIZER_FILES, download
from zoo.errors import ZooError
from zoo.hub import decoders, mixers
from zoo.hub.names import BUFFERS, Link, Shapes, links, style_of
from zoo.hub.tensors import INDEX, SINGLE, TYPES, Stored, open_files, read_json, weight_files
from zoo.models.provenance import Provenance
from zoo.models.registry import is_zoo_model

SUFFIXES, PICKLES = (".safetensors", ".npz"), (".bin", ".pt", ".pth", ".ckpt", ".pkl")
NO_PICKLES = "Pickled weights (.bin, .pt) can run code, so they are never read: convert them to safetensors."


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model whose config and tensor headers have been read. `address` opens these very weights again."""

    path: Path
    address: str
    architecture: str
    config: Any
    theirs: dict[str, Any]  # its config.json
    tensors: dict[str, Stored]

    @staticmethod
    def is_at(source: str) -> bool:
        path = Path(source).expanduser()
        if source.startswith("hf:") or path.is_file():
            return source.startswith("hf:") or path.suffix.lower() in SUFFIXES + PICKLES
        if any((path / name).is_dir() for name in (STEPS, "meta")):  # one of ours, with other files put in it
            return False
        with contextlib.suppress(ZooError):
            if {"model_type", "architecture"} & set(read_json(path / "config.json")):
                return True
        return path.is_dir() and any(file.suffix.lower() in SUFFIXES + PICKLES for file in path.iterdir())

    @classmethod
    def open(cls, source: str) -> "Pretrained":
        if remote := source.startswith("hf:"):
            path = download(source[3:], ("config.json", "generation_config.json", INDEX, *TOKENIZER_FILES))
            address = f"{source.partition('@')[0]}@{path.name}"
        else:
            address = str(path := Path(source).expanduser().absolute())
        folder = path.parent if path.is_file() else path
        lone = path.is_file() and path.name != SINGLE  # such a file need not belong to the config beside it
        theirs = read_json(folder / "config.json") if (folder / "config.json").exists() and not lone else {}
        try:
            # Before the weights, which may take an hour to download.
            architecture, config = decoders.read_config(theirs) if "model_type" in theirs else ("mixer", None)
            files = [path] if path.is_file() else [folder / name for name in weight_files(folder)]
            if remote and not all(file.exists() for file in files):
                download(address[3:], [file.name for file in files], progress=True)
            if path.suffix.lower() in PICKLES or not (files[0].exists() or (folder / INDEX).exists()):
                raise ZooError(f"it has no {SINGLE}. {NO_PICKLES}")
            tensors = open_files(files)
            return cls(path, address, architecture, config or mixers.read_config(theirs, tensors), theirs, tensors)
        except ZooError as error:
            raise ZooError(f"Cannot load {source}: {error}") from None

    def tokenizer(self) -> Tokenizer | None:
        folder = self._folder
        if self.architecture == "mixer" or not (folder / "tokenizer.json").exists():
            return None
        return dataclasses.replace(Tokenizer.load(folder), name=self.address.partition("@")[0].removeprefix("hf:"))

    def classes(self) -> tuple[str, ...] | None:
        names = self.theirs.get("label_names")
        return tuple(map(str, names)) if isinstance(names, list) and len(names) == self.config.classes else None

    def provenance(self) -> Provenance:
        generation = self._folder / "generation_config.json"
        original = {
            "config": self.theirs if self.architecture != "mixer" else {},
            "generation": read_json(generation) if generation.exists() else {},
            "style": self._style,
            "types": {name: tensor.dtype for name, tensor in self.tensors.items() if not BUFFERS.fullmatch(name)},
        }
        return Provenance.of(self.address, original, self.classes())

    def check_weights(self, model: Any, fresh: tuple[str, ...] = ()) -> None:
        shapes = weight_shapes(model)
        if not is_zoo_model(model) or type(model.config) is not type(self.config):
            raise ZooError(f"{self.address} holds a {self.architecture} model. Give it as the source itself.")
        table = links(self.architecture, self._style, model.config, shapes)
        if stray := set(shapes) - set(fresh) - {path for link in table for path in link.paths}:
            raise ZooError(f"A {self.architecture} model such as {self.address} has no {min(stray)}.")
        wanted = {link.name: link.shape(shapes) for link in table}
        found = {name: tensor.shape for name, tensor in self.tensors.items() if not BUFFERS.fullmatch(name)}
        found |= {link.name: wanted[link.name] for link in table if link.paths[0] in fresh}
        if self.architecture != "mixer" and model.config.tied and self._repeats_embedding(table[0].name):
            del found["lm_head.weight"]
        check_shapes(self.address, "weights", found, wanted)
        for name in wanted.keys() & self.tensors.keys():
            if (dtype := self.tensors[name].dtype) not in (known.name for known in TYPES.values()):
                raise ZooError(f"{name} in {self.address} is {dtype}. Only float32, bfloat16 and float16 are read.")

    def read_weights(self, model: Any, like: Mapping[str, Any]) -> dict[str, jax.Array]:
        shapes, arrays = weight_shapes(model), {}
        table = links(self.architecture, self._style, model.config, shapes)
        with together(spans_hosts(like)):
            # The largest first, so that the copy in hand is small by the time that memory is nearly full.
            for path, x in sorted(like.items(), key=lambda item: -math.prod(item[1].shape)):
                arrays[path] = self._read(path, x, [link for link in table if path in link.paths], shapes)
        return arrays

    def _read(self, path: str, like: Any, table: list[Link], shapes: Shapes) -> jax.Array:
        boxes: dict[tuple[range, ...], list[Any]] = {}  # with the devices that hold each
        for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
            boxes.setdefault(tuple(range(n)[cut] for n, cut in zip(like.shape, index, strict=True)), []).append(device)
        shards = []
        for box, devices in boxes.items():
            shard: Any = np.zeros(tuple(map(len, box)), like.dtype)  # a vocabulary's padding stays zero
            for link in table:
                if all(at in span for at, span in zip(link.index, box, strict=False)):
                    view = link.ours(self.tensors[link.name].load(), path, shapes)
                    piece = view[tuple(slice(span.start, span.stop) for span in box[len(link.index) :])]
                    where = [at - span.start for at, span in zip(link.index, box, strict=False)]
                    shard[(*where, *map(slice, piece.shape))] = piece
            shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)

    def _repeats_embedding(self, embedding: str) -> bool:
        """Some files hold a tied head all the same."""
        pair = [self.tensors.get(name) for name in (embedding, "lm_head.weight")]
        return pair[0] is not None and pair[1] is not None and np.array_equal(pair[0].load(), pair[1].load())

    @property
    def _style(self) -> str:
        return style_of(self.architecture, self.config, self.tensors)

    @property
    def _folder(self) -> Path:
        return self.path.parent if self.path.is_file() else self.path
