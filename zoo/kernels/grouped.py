"""The grouped product on one device: rows sorted by group, each multiplied by its group's matrix.

`jax.lax.ragged_dot` is not used. On CPU it multiplies every row by every matrix, and on GPU its backward pass may.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.kernels.products import contract


@dataclasses.dataclass(frozen=True)
class Tiled:
    """A loop over the groups, and in each over as many tiles of rows as it has. At most one tile a group is wasted."""

    tile: int
    name = "tiled"

    def product(self, x: jax.Array, w: jax.Array, sizes: jax.Array, transpose: bool) -> jax.Array:
        tile = min(self.tile, len(x))
        rows = len(x)
        x = _pad_rows(x, tile)

        def group(out: jax.Array, own: Any) -> tuple[jax.Array, None]:
            matrix, start, size = own

            def one_tile(index: jax.Array, out: jax.Array) -> jax.Array:
                y = contract(_tile(x, start, size, index, tile), matrix, (1, int(transpose)), x.dtype)
                return lax.dynamic_update_slice_in_dim(
                    out, y, start + index * tile, 0
                )  # the next group overwrites the rest

            return lax.fori_loop(0, -(-size // tile), one_tile, out), None

        out = jnp.zeros((len(x), w.shape[1 if transpose else 2]), x.dtype)
        return lax.scan(group, out, (w, jnp.cumsum(sizes) - sizes, sizes))[0][:rows]

    def outer(self, x: jax.Array, dy: jax.Array, sizes: jax.Array) -> jax.Array:
        tile = min(self.tile, len(x))
        x = _pad_rows(x, tile)
        dy = _pad_rows(dy, tile)

        def group(own: Any) -> jax.Array:
            start, size = own

            def part(index: Any) -> jax.Array:
                return contract(
                    _tile(x, start, size, index, tile), _tile(dy, start, size, index, tile), (0, 0), jnp.float32
                )

            return lax.fori_loop(1, -(-size // tile), lambda index, total: total + part(index), part(0))

        return lax.map(group, (jnp.cumsum(sizes) - sizes, sizes))


@dataclasses.dataclass(frozen=True)
class Megablox:
    """The TPU kernels that ship with JAX."""

    interpret: bool = False
    name = "megablox"

    def product(self, x: jax.Array, w: jax.Array, sizes: jax.Array, transpose: bool) -> jax.Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

        y = gmm(self._fill(x), w, sizes, x.dtype, self._tiling, transpose_rhs=transpose, interpret=self.interpret)
        return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), y[: len(x)], 0)  # it leaves other rows unwritten

    def outer(self, x: jax.Array, dy: jax.Array, sizes: jax.Array) -> jax.Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

        return tgmm(
            self._fill(x).T, self._fill(dy), sizes, jnp.dtype("float32"), self._tiling, interpret=self.interpret
        )

    @staticmethod
    def _fill(x: jax.Array) -> jax.Array:
        return _pad_rows(x, -len(x) % 256)

    @staticmethod
    def _tiling(m: int, k: int, n: int) -> tuple[int, int, int]:
        return 256, min(k, 512), min(n, 512)


Kernel = Tiled | Megablox


def choose(platform: str) -> Kernel:
    return Megablox() if platform == "tpu" else Tiled(128 if platform == "cpu" else 2048)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_matmul(
    kernel: Kernel, x: Float[Array, "rows a"], w: Float[Array, "groups a b"], sizes: Int[Array, " groups"]
) -> Float[Array, "rows b"]:
    """Rows past the last group give zeros. The gradient of `w` is formed in float32."""
    return kernel.product(x, w.astype(x.dtype), sizes, False)


def _backward(kernel: Kernel, saved: tuple[jax.Array, ...], dy: jax.Array) -> tuple[Any, ...]:
    x, w, sizes = saved
    return kernel.product(dy, w.astype(x.dtype), sizes, True), kernel.outer(x, dy, sizes).astype(w.dtype), None


grouped_matmul.defvjp(lambda kernel, *inputs: (grouped_matmul(kernel, *inputs), inputs), _backward)


def _pad_rows(x: jax.Array, count: int) -> jax.Array:
    return jnp.pad(x, ((0, count), (0, 0)))


def _tile(x: jax.Array, start: jax.Array, size: jax.Array, index: Any, tile: int) -> jax.Array:
    rows = lax.dynamic_slice_in_dim(x, start + index * tile, tile)
    return jnp.where(index * tile + jnp.arange(tile)[:, None] < size, rows, 0)
