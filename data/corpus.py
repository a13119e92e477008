"""A corpus as one memory-mapped stream of tokens: .bin files in place, text through the cache."""

import dataclasses
import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from zoo.data.documents import Paths, find_files, name_of, read_text
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.files import PathLike, cache_dir

CACHE_FORMAT = 1
PIECE, CONTEXT, PIECES_AT_ONCE = 2**16, 256, 64
SAMPLES, SAMPLE_TOKENS = 1024, 2**14
LLMC_MAGIC = (20240520, 20240801)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Token arrays, read as if joined. `tokenizer` is None for token files whose tokenizer was not named."""

    name: str
    parts: tuple[np.ndarray, ...]
    tokenizer: Tokenizer | None

    @classmethod
    def open(cls, paths: "Paths | Corpus", tokenizer: PathLike | Tokenizer | None = None) -> "Corpus":
        if isinstance(paths, Corpus):
            return paths
        files = find_files(paths)
        name = name_of(files)
        if holds_tokens(files):
            return cls(name, tuple(map(_map_bin, files)), None if tokenizer is None else Tokenizer.load(tokenizer))
        tokenizer = Tokenizer.load("bytes" if tokenizer is None else tokenizer)
        return cls(name, (_tokenize_once(files, tokenizer),), tokenizer)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def cut(self, start: int, stop: int) -> list[np.ndarray]:
        views = []
        for part in self.parts:
            if start < len(part) and stop > 0:
                views.append(part[max(start, 0) : stop])
            start, stop = start - len(part), stop - len(part)
        return views

    def slice(self, start: int, stop: int) -> "Corpus":
        return dataclasses.replace(self, parts=tuple(self.cut(start, stop)))

    def fingerprint(self) -> str:
        """The length, and a hash of every token of a small corpus or of evenly spaced blocks of a large one."""
        total, digest = len(self), hashlib.sha256()
        for start in range(0, total, max(SAMPLE_TOKENS, total // SAMPLES)):
            for view in self.cut(start, start + SAMPLE_TOKENS):
                digest.update(view.astype("<u4").tobytes())
        return f"{total} tokens, {digest.hexdigest()[:16]}"


def holds_tokens(files: list[Path]) -> bool:
    kinds = {file.suffix.lower() == ".bin" for file in files}
    if len(kinds) > 1:
        raise ZooError("The data mixes text files and .bin token files. Give one kind.")
    return kinds.pop()


def _map_bin(path: Path) -> np.ndarray:
    if path.stat().st_size % 2:
        raise ZooError(f"{path} has an odd number of bytes, so it is cut short or does not hold uint16 tokens.")
    tokens = np.asarray(np.memmap(path, "<u2", "r"))
    if int.from_bytes(tokens[:2].tobytes(), "little") in LLMC_MAGIC or path.with_suffix(".idx").exists():
        raise ZooError(f"{path} is an llm.c or Megatron token file. Only bare uint16 tokens can be read.")
    return tokens


def _tokenize_once(files: list[Path], tokenizer: Tokenizer) -> np.ndarray:
    """The cache's name holds the format version and a hash of the content and the tokenizer."""
    key = hashlib.sha256(tokenizer.digest.encode())
    for file in files:
        with file.open("rb") as raw:
            key.update(hashlib.file_digest(raw, "sha256").digest())
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    path = cache_dir() / "tokens" / f"v{CACHE_FORMAT}-{key.hexdigest()[:32]}.{dtype.name}"
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch, open(f"{scratch}/tokens", "wb") as out:
                for ids in _tokenize(files, tokenizer):
                    out.write(ids.astype(dtype).tobytes())
                out.flush()
                os.fsync(out.fileno())
                os.replace(out.name, path)
        except OSError as error:
            raise ZooError(f"Cannot write the token cache: {error}. Set ZOO_CACHE to a folder with room.") from None
    return np.asarray(np.memmap(path, dtype, "r"))


def _tokenize(files: list[Path], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    for file in files:
        pieces, empty = _pieces(read_text(file), tokenizer), True
        while some := list(itertools.islice(pieces, PIECES_AT_ONCE)):
            empty = False
            yield from tokenizer.encode_batch(some)
        if empty:
            raise ZooError(f"The data file {file} is empty.")
        yield np.array([tokenizer.eot])


def _pieces(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[str]:
    """A document in pieces that give the same tokens as the whole, so that it streams and uses all cores."""
    if tokenizer.definition is None:
        yield from blocks
        return
    text, target = "", PIECE
    for block in blocks:
        text += block
        while len(text) > target + PIECE:
            if cut := _safe_cut(text, target, tokenizer):
                yield text[:cut]
                text, target = text[cut:], PIECE
            else:
                target += PIECE
    if text:
        yield text


def _safe_cut(text: str, start: int, tokenizer: Tokenizer) -> int | None:
    """The end of a word after `start` where cutting changes none of the tokens around it, if one is found soon."""
    for match in itertools.islice(re.compile(r"(?<=\S)\s").finditer(text, start, start + PIECE - CONTEXT), 16):
        left, right = text[max(0, match.start() - CONTEXT) : match.start()], text[match.start() :][:CONTEXT]
        whole, *halves = tokenizer.encode_batch([left + right, left, right])
        if np.array_equal(whole, np.concatenate(halves)):
            return match.start()
    return None
