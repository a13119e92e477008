"""offload, reshard and param_dtype."""

import collections

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import abstract, assert_same_gradients, gradients, make_batch, tiny, weights_of
from programs import collectives, scratch

import zoo
from zoo.sharding.variables import assign, values


def held(tree):
    """The bytes on the first device, and in its host's pinned memory."""
    total = collections.Counter()
    for array in jax.tree.leaves(tree):
        total[array.addressable_shards[0].data.sharding.memory_kind] += array.addressable_shards[0].data.nbytes
    return total["device"], total["pinned_host"]


@pytest.mark.parametrize(
    ("preset", "weights", "on_device", "on_host"),
    [
        ("zero1,offload=1", 4, 0, 1),
        ("zero1,param_dtype=bfloat16", 2, 1.5, 0),
        ("zero2,param_dtype=bfloat16,offload=1", 2, 0, 1.5),
    ],
)
@pytest.mark.slow
def test_bytes_per_parameter_after_a_step_and_after_a_resume(preset, weights, on_device, on_host, tmp_path):
    model = tiny(preset, layers=1)
    count, trainer = sum(x.size for x in values(model).values()), zoo.Trainer(model, optax.adam(1e-3))
    trainer.step(make_batch())
    trainer.save(tmp_path)
    before = jax.tree.map(np.array, jax.tree.leaves((values(model), trainer.opt_state)))
    for _ in range(2):
        assert held(nnx.state(model)) == (weights * count, 0)
        assert held(trainer.opt_state) == (on_device * count + 4, on_host * count)  # and Adam's step count
        trainer.restore(tmp_path)
    np.testing.assert_equal(jax.device_get(jax.tree.leaves((values(model), trainer.opt_state))), before)


def test_the_levers_leave_the_float32_gradients_of_the_stored_weights_alone():
    model, plain, batch = (
        tiny("dp=2,fsdp=2,tp=2,reshard=0,offload=1,param_dtype=bfloat16"),
        tiny(devices=1),
        make_batch(),
    )
    assign(plain, {path: jax.numpy.asarray(x, "float32") for path, x in weights_of(model).items()})
    assert_same_gradients(gradients(model, batch, microbatches=2), gradients(plain, batch))


@pytest.mark.parametrize("microbatches", [1, 4])
def test_without_resharding_the_weights_are_gathered_once_a_step(microbatches):
    model = abstract("fsdp,reshard=0", name="gpt-small", dtype="bfloat16")
    found, count = collectives(model, 32, microbatches), zoo.layout_of(model).parameters
    assert sum(c.bytes for c in found if c.kind == "all_gather") / count == pytest.approx(2, rel=0.02)
    assert {c.dtype for c in found if c.kind == "reduce_scatter"} == {"float32"}


@pytest.mark.slow
def test_without_resharding_a_device_holds_the_whole_model_during_a_step():
    whole, sizes = 4 * zoo.layout_of(abstract(layers=24)).parameters, {"rows": 8, "layers": 24}
    assert scratch("fsdp,reshard=0", **sizes) - scratch("fsdp", **sizes) > 0.8 * whole


def test_updates_too_small_for_bfloat16_add_up_in_the_master_copy_which_checkpoints_hold(tmp_path):
    nudge = optax.stateless(lambda grads, _: jax.tree.map(lambda g: 0 * g + 2**-11, grads))
    model = zoo.load("gpt-nano", "zero1", param_dtype="bfloat16", layers=1, width=32)
    trainer, seen = zoo.Trainer(model, nudge), []
    for _ in range(17):
        trainer.step(make_batch())
        seen.append(float(model.norm.scale[0]))
    assert (seen[:8], seen[-1]) == ([1] * 8, 1 + 2**-7)
    trainer.save(tmp_path)
    assert zoo.load(tmp_path, "tp").norm.scale[0] == 1 + 17 * 2**-11
