"""What a batch must look like, checked on the host."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from zoo.errors import ZooError

Batch = Mapping[str, Any]


def check_tokens(name: str, tokens: Any, vocab_size: int | None, counted: Any = True) -> Any:
    """`tokens` as an array, if it holds `[batch, seq]` ids that lie in the vocabulary wherever `counted` is true."""
    if not isinstance(tokens, jax.Array | np.ndarray):
        try:
            tokens = np.asarray(tokens)
        except ValueError:
            raise ZooError(f"The rows of {name} differ in length. Pad them to one length.") from None
    if tokens.ndim != 2 or not tokens.size or not np.issubdtype(tokens.dtype, np.integer):
        raise ZooError(f"{name} must be integer token ids of shape [batch, seq]; found {tokens.dtype}{tokens.shape}.")
    if not isinstance(tokens, jax.core.Tracer) and getattr(tokens, "is_fully_addressable", True):
        check_ids(name, tokens, vocab_size, counted)
    return tokens


def check_ids(name: str, ids: Any, vocab_size: int | None, counted: Any = True) -> None:
    if vocab_size is None:
        return
    ids = np.asarray(ids)
    bad = ((ids < 0) | (ids >= vocab_size)) & counted
    if bad.any():
        raise ZooError(
            f"Token id {ids[bad][0]} in {name} is outside the model's vocabulary of {vocab_size}. "
            "Use the tokenizer that belongs to the model, or a model with a larger vocab_size."
        )


def check_vocabulary(batch: Batch, vocab_size: int | None) -> None:
    """Refuse ids that the model does not have. A target of weight 0 may be anything."""
    inputs, targets = batch.get("inputs"), batch.get("targets")
    if isinstance(inputs, np.ndarray) and np.issubdtype(inputs.dtype, np.integer):
        check_ids("inputs", inputs, vocab_size)
        counted = np.asarray(batch.get("weights", 1)) != 0
        if getattr(targets, "shape", None) == inputs.shape and counted.shape in ((), inputs.shape):
            check_ids("targets", targets, vocab_size, counted)


def count_rows(batch: Any) -> int:
    if not isinstance(batch, Mapping) or not batch:
        raise ZooError(
            f"A batch is a dict of arrays, like {{'inputs': x, 'targets': y}}; found {type(batch).__name__}."
        )
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(dict(batch))}
    if len(sizes) != 1 or sizes == {()}:
        shapes = jax.tree.map(np.shape, dict(batch))
        raise ZooError(f"The arrays of a batch must have the same number of rows; found the shapes {shapes}.")
    return sizes.pop()[0]


def check_fields(batch: Batch) -> None:
    """The fields that the default loss reads. A misspelt `weights` must not be ignored."""
    known = ("inputs", "targets", "weights", "segments")
    if not set(known[:2]) <= set(batch) <= set(known):
        raise ZooError(
            f"A batch has inputs and targets, and may have weights and segments; this one has {', '.join(batch)}. "
            "Other fields need Trainer(loss=...)."
        )
    if not np.issubdtype(batch["targets"].dtype, np.integer):
        raise ZooError(f"targets must be integers, not {batch['targets'].dtype}. Others need Trainer(loss=...).")
    tokens = np.issubdtype(batch["inputs"].dtype, np.integer) and batch["targets"].ndim == 2
    for name in ("weights", "segments", *(["inputs"] if tokens else [])):
        if name in batch and batch[name].shape != batch["targets"].shape:
            raise ZooError(f"{name} has shape {batch[name].shape}, but targets has {batch['targets'].shape}.")
