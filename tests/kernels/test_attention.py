"""Windows, soft caps, sinks and narrower values in every kernel, against the formula."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import abstract, attention_inputs, relative_error
from programs import equations, scratch, traced_step

from zoo.kernels import attention as kernels
from zoo.kernels.masks import Mask
from zoo.kernels.tiled import tiled
from zoo.layers import ring

SINKS = np.array([-1, 0.5, 2, 4], np.float32)
SCALE = 0.3


def formula(q, k, v, segments, *, mask, scale, softcap, sinks):
    k, v = (jnp.repeat(x, 2, axis=2) for x in (k, v))
    scores = softcap * jnp.tanh(jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale / softcap)
    behind = np.subtract.outer(np.arange(q.shape[1]), np.arange(q.shape[1]))
    seen = (abs(behind) < (mask.window or np.inf)) & ((behind >= 0) | (not mask.causal))
    seen = seen & (segments[:, None, :, None] == segments[:, None, None, :])
    mass = jnp.where(seen, jnp.exp(scores), 0)
    return jnp.einsum("bhqk,bkhd->bqhd", mass / (mass.sum(-1, keepdims=True) + jnp.exp(sinks)[:, None, None]), v)


def over_four_devices(q, k, v, segments, sinks, **scoring):
    mesh, cut = jax.sharding.Mesh(jax.devices()[:4], "cp"), jax.P(None, "cp")

    def local(q, k, v, segments, sinks):
        return ring.ring(q, k, v, segments, sinks=sinks[0], **scoring)

    specs = (cut, cut, cut, cut, jax.P("cp"))
    split = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=cut, check_vma=False)
    return split(q, k, v, segments, jnp.tile(sinks, (4, 1)))


@pytest.mark.parametrize(
    ("kernel", "seq", "mask"),
    [
        (kernels.plain, 300, Mask(window=30)),
        (tiled, 45, Mask()),
        (tiled, 45, Mask(window=7)),
        (tiled, 45, Mask(causal=False, window=7)),
        (over_four_devices, 48, Mask(window=17)),  # from the two devices before
        (over_four_devices, 48, Mask(window=30)),  # round the ring
        pytest.param(functools.partial(kernels.splash, interpret=True), 256, Mask(window=70), marks=pytest.mark.slow),
    ],
)
def test_a_kernel_gives_the_formulas_output_and_gradients(kernel, seq, mask, monkeypatch):
    monkeypatch.setattr("zoo.kernels.masks.TILE", 8)
    q, k, v, dy, segments = attention_inputs(seq, packed=True)

    def both_ways(attend):
        def call(q, k, v, sinks):
            return attend(q, k, v, segments, mask=mask, scale=SCALE, softcap=2.0, sinks=sinks)

        out, back = jax.vjp(call, q, k, v[..., :12], SINKS)
        return out, *back(dy[..., :12])

    for got, want in zip(jax.jit(lambda: both_ways(kernel))(), jax.jit(lambda: both_ways(formula))(), strict=True):
        assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize(
    ("device", "seq", "expected"),
    [
        (SimpleNamespace(platform="gpu", compute_capability="9.0"), 1024, "tiled (not cudnn: it takes no sinks)"),
        (SimpleNamespace(platform="tpu"), 1024, "splash"),
        (SimpleNamespace(platform="tpu"), 1000, "tiled (not splash: the sequence length is no multiple of 128)"),
        (SimpleNamespace(platform="cpu"), 1024, "tiled"),
    ],
)
def test_sinks_take_a_kernel_that_has_them(device, seq, expected):
    assert kernels.choose("auto", device, jnp.bfloat16, seq, 64, extras="sinks")[1] == expected


@pytest.mark.parametrize("name", ["gemma2-nano", pytest.param("gpt-oss-nano", marks=pytest.mark.slow)])
def test_memory_is_linear_in_the_length_with_a_cap_or_sinks(name):
    shape = {"name": name, "layers": 1, "window": None, "seq_len": 16384, "devices": 1}
    assert abstract(**shape).describe(8192)["attention"] == "tiled"
    short, long = (scratch("ddp", rows=1, seq=seq, **shape) for seq in (8192, 16384))
    assert long <= 2.2 * short


def traced(preset, devices, **fields):
    model = abstract(preset, devices, name="llama-nano", layers=1, seq_len=4096, **fields)
    return list(equations(traced_step(model, 1)))


@pytest.mark.parametrize(("preset", "devices", "kernel"), [("ddp", 1, "plain"), ("ddp", 1, "tiled"), ("cp", 4, "auto")])
def test_a_window_skips_the_scores_that_it_hides(preset, devices, kernel):
    def scores(window):
        steps = traced(preset, devices, attention=kernel, window=window)
        return sum(trips * e.outvars[0].aval.size for e, trips in steps if e.primitive.name == "exp")

    assert scores(256) < scores(None) / 3


def test_under_cp_only_a_windows_keys_travel():
    steps = traced("cp", 4, window=256)
    assert {x.aval.shape[1] for e, _ in steps if e.primitive.name == "ppermute" for x in e.invars} == {255}
