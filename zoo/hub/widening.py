"""Quantised tensors, seen as the floats that they stand for. Each is widened a box at a time, as it is read."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from zoo.errors import ZooError
from zoo.hub.tensors import FP8, Stored

Tensors = dict[str, Stored]
Box = tuple[slice, ...]

MXFP4_GROUP = 32  # numbers that share an exponent, two to a byte
MXFP4_EXPONENT_BIAS = 127
FP4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def check_quantization(settings: Any) -> None:
    """`settings` is a config's `quantization_config`."""
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    if settings is not None and method != "mxfp4" and not (method == "fp8" and _fp8_block(settings)):
        raise ZooError(
            f"quantization_config with the method {method!r} is not implemented; mxfp4 is, and fp8 with a "
            "weight_block_size. Use the model's unquantised files."
        )


def widened(tensors: Tensors, settings: dict[str, Any] | None) -> Tensors:
    """With one tensor in place of each quantised one and its scales."""
    found = dict(tensors)
    method = settings["quant_method"] if settings else None
    for name, tensor in tensors.items():
        if method == "mxfp4" and name.endswith("_blocks"):
            own = name.removesuffix("_blocks")
            found[own] = _from_mxfp4(name, found.pop(name), found.pop(f"{own}_scales", None))
        elif settings and method == "fp8" and tensor.dtype == FP8.name:
            found[name] = _from_fp8(name, tensor, found.pop(f"{name}_scale_inv", None), _fp8_block(settings))
    return found


def _fp8_block(settings: dict[str, Any]) -> list[int]:
    block = settings.get("weight_block_size")
    fits = isinstance(block, list) and len(block) == 2 and all(isinstance(n, int) and n > 0 for n in block)
    return list(block or ()) if fits else []


def _from_fp8(name: str, weight: Stored, scales: Stored | None, block: list[int]) -> Stored:
    """A matrix, with a scale for each block. The last blocks may be partial."""
    grid = tuple(-(-length // size) for length, size in zip(weight.shape, block, strict=False))
    if scales is None or len(weight.shape) != 2 or scales.shape != grid or not scales.is_float:
        raise ZooError(f"{name} is FP8, so it must be a matrix with a {name}_scale_inv of floats in the shape {grid}.")

    def read(box: Box) -> np.ndarray:
        rows, columns = (np.array(span) // size for span, size in zip(_spans(box, weight.shape), block, strict=True))
        return weight.read(box).astype(np.float32) * scales.read(()).astype(np.float32)[np.ix_(rows, columns)]

    return Stored(weight.shape, "float32", read)


def _from_mxfp4(name: str, blocks: Stored, scales: Stored | None) -> Stored:
    """`[experts, outputs, groups, 16]` bytes stand for `[experts, inputs, outputs]`. bfloat16 holds them exactly."""
    packed = blocks.dtype == "U8" and len(blocks.shape) == 4 and blocks.shape[-1] == MXFP4_GROUP // 2
    if scales is None or not packed or (scales.dtype, scales.shape) != ("U8", blocks.shape[:-1]):
        raise ZooError(f"{name} is not MXFP4: that has groups of 16 bytes, and a byte for each in its _scales.")
    experts, outputs, groups, _ = blocks.shape
    shape = (experts, groups * MXFP4_GROUP, outputs)
    return Stored(shape, "bfloat16", functools.partial(_read_mxfp4, blocks, scales, shape))


def _read_mxfp4(blocks: Stored, scales: Stored, shape: tuple[int, ...], box: Box) -> np.ndarray:
    experts, inputs, outputs = _spans(box, shape)
    first_group, skipped = divmod(inputs.start, MXFP4_GROUP)
    groups = slice(first_group, -(-inputs.stop // MXFP4_GROUP))
    result = np.empty((len(experts), len(inputs), len(outputs)), ml_dtypes.bfloat16)
    for place, expert in enumerate(experts):
        own = (slice(expert, expert + 1), slice(outputs.start, outputs.stop), groups)
        pairs = blocks.read((*own, slice(None)))[0]
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], MXFP4_GROUP)
        exponents = scales.read(own)[0].astype(np.int32) - MXFP4_EXPONENT_BIAS
        values = np.ldexp(FP4_VALUES[codes], exponents[..., None]).reshape(len(outputs), -1)
        result[place] = values[:, skipped : skipped + len(inputs)].T
    return result


def _spans(box: Box, shape: tuple[int, ...]) -> list[range]:
    return [range(length)[cut] for length, cut in zip(shape, box or [slice(None)] * len(shape), strict=True)]
