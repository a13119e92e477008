"""On CPU, every device takes a program's collectives in one order."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from helpers import tiny
from jax._src import cache_key

import zoo
from zoo.planning.hlo import Module
from zoo.runtime.collective_order import COLLECTIVES, NAME


def test_a_collective_beside_a_loop_of_others_waits_its_turn():
    mesh = zoo.layout_of(tiny("dp=8", layers=1)).mesh

    def both(x):
        looped = jax.lax.fori_loop(0, 3, lambda _, y: jax.lax.psum(y, "dp") / 8 + 1, x)
        return looped + jax.lax.all_gather(x, "dp").max()

    program = jax.jit(jax.shard_map(both, mesh=mesh, in_specs=jax.P("dp"), out_specs=jax.P("dp"), check_vma=False))
    x = jnp.arange(8.0)
    np.testing.assert_allclose(program(x), 3.5 + 3 + 7)
    text = program.lower(x).compile().as_text()
    entry = text[text.index("ENTRY") :]
    assert not any(f" {opcode}(" in entry for opcode in (*COLLECTIVES, "while"))
    first, second = (line for line in entry.splitlines() if "to_apply=%in_turn" in line)
    (baton,) = (line for line in entry.splitlines() if f"({first.split()[0]}), index=1" in line)
    assert baton.split()[0] in second
    assert sum(count for each, _, count in Module(text).walk() if each.opcode in COLLECTIVES) == 4


def test_the_persistent_cache_tells_ordered_programs_from_others():
    tiny("dp=8", layers=1)
    assert cache_key.custom_hook().endswith(NAME)
    assert "custom_hook()" in inspect.getsource(cache_key.get)


def test_steps_that_nobody_awaits_do_not_fill_the_runtimes_queue():
    def slow(model, batch):
        x = jax.lax.fori_loop(0, 300, lambda _, x: jnp.tanh(model(x)), batch["x"])
        return x.sum(), 1, {}

    model = zoo.shard(lambda: nnx.Linear(64, 64, rngs=nnx.Rngs(0)), "ddp", devices=jax.devices()[:2])
    trainer = zoo.Trainer(model, optax.sgd(0.01), loss=slow)
    losses = []
    for _ in range(40):
        losses.append(trainer.step({"x": np.ones((64, 64), np.float32)})["loss"])
        assert sum(not loss.is_ready() for loss in losses) < 8
