"""Documents as one stream of tokens, in bounded memory and on all cores."""

import collections
import concurrent.futures
import itertools
import os
import re
from collections.abc import Iterable, Iterator

import numpy as np

from zoo.data.tokenizer import Tokenizer

# In characters.
PIECE = 2**16
CONTEXT = 256
LONGEST_PIECE = 2**20
TRIES = 8  # cuts of each kind
BATCH = min(2**18 * (os.cpu_count() or 1), 2**23)  # characters
PLACES = tuple(map(re.compile, (r"(?<=\S)\s", r"(?<=\w)\W", r"(?s).")))  # to cut before, best first


def tokenize(documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Each document is followed by end-of-text. The next batch is read while the last is being encoded."""
    end = np.array([tokenizer.eot], np.int32)

    def encode(pieces: list[str | None]) -> np.ndarray:
        ids = iter(tokenizer.encode_batch([piece for piece in pieces if piece is not None]))
        return np.concatenate([end if piece is None else next(ids) for piece in pieces])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        pending: collections.deque[concurrent.futures.Future[np.ndarray]] = collections.deque()
        for batch in _batches(documents, tokenizer):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _batches(documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> Iterator[list[str | None]]:
    """Pieces of text, with None where a document ends."""
    batch: list[str | None] = []
    size = 0
    for blocks in documents:
        for piece in itertools.chain(pieces(blocks, tokenizer), [None]):
            batch.append(piece)
            if (size := size + len(piece or "") + 16) > BATCH:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch


def pieces(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[str]:
    """A document in pieces that give the same tokens as the whole. Where it is cut depends on its text alone."""
    if tokenizer.definition is None:
        yield from blocks
        return
    text = ""
    target = PIECE
    for block in blocks:
        text += block
        while len(text) > target + PIECE:
            if cut := _safe_cut(text, target, tokenizer) or (target >= LONGEST_PIECE and (target, target)):
                yield text[: cut[0]]
                text = text[cut[1] :]
                target = PIECE
            else:
                target += PIECE
    if text:
        yield text


def _safe_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """Where one piece may end and the next start, soon after `start`, without changing the tokens around."""
    for place in PLACES:
        for match in itertools.islice(place.finditer(text, start, start + PIECE - CONTEXT), TRIES):
            at = match.start()
            left = text[max(0, at - CONTEXT) : at]
            right = text[at : at + CONTEXT]
            whole, before, *afters = tokenizer.encode_batch([left + right, left, right, right[1:]])
            # SentencePiece puts a space before each piece, which then stands for the one between them.
            for skip, after in enumerate(afters[: 2 if right[0] == " " else 1]):
                if np.array_equal(whole, np.concatenate([before, after])):
                    return at, at + skip
    return None
