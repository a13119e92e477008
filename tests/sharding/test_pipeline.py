import functools

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import TINY, abstract, assert_same_gradients, gradients, image_batch, make_batch, tiny, weights_of
from jobs import metrics, train
from programs import equations, scratch, traced_step
from safetensors.numpy import load_file

import zoo
from zoo.cli import main
from zoo.sharding.stages import idle_fraction
from zoo.sharding.variables import assign, variables
from zoo.training.program import default_loss

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
INTERLEAVED = "pp=2,fsdp=4,schedule=interleaved"


@functools.cache
def on_one_device(name):
    batch = image_batch() if name == "mixer-nano" else make_batch(packed=True)
    return batch, gradients(tiny(devices=1, name=name, layers=4), batch)


@pytest.mark.parametrize(
    ("name", "preset", "microbatches", "remat"),
    [
        ("gpt-nano", "pp=2,fsdp=2,tp=2", 4, "none"),
        ("gpt-nano", "pp,schedule=interleaved", 4, "matmuls"),
        ("gpt-nano", "pp,schedule=1f1b", 8, "none"),
        slow("gpt-nano", INTERLEAVED, 1, "none"),
        slow("llama-nano", "pp=2,cp=2,fsdp=2,schedule=1f1b,reshard=0", 2, "full"),
        slow("moe-nano", "pp=2,dp=2,ep=2", 2, "none"),
        slow("moe-nano", "pp=2,dp=2,ep=2,schedule=1f1b,zero=2", 4, "none"),
        slow("moe-nano", "pp=2,ep=2,tp=2,schedule=interleaved", 4, "none"),
        slow("mixer-nano", "pp=2,dp=2,tp=2,schedule=1f1b", 2, "none"),
    ],
)
def test_every_schedule_gives_one_devices_gradients(name, preset, microbatches, remat):
    batch, expected = on_one_device(name)
    assert_same_gradients(
        gradients(tiny(preset, name=name, layers=4, remat=remat), batch, microbatches=microbatches), expected
    )


@pytest.mark.parametrize(("stages", "microbatches"), [(2, 6), (4, 8)])
@pytest.mark.parametrize(("schedule", "chunks"), [("gpipe", 1), ("interleaved", 2), ("interleaved", 3), ("1f1b", 1)])
def test_the_traced_step_has_the_ticks_of_the_formula(schedule, chunks, stages, microbatches):
    model = abstract(f"pp={stages},schedule={schedule},chunks={chunks}", stages, **{**TINY, "layers": 12 * stages // 2})
    sends = {1: 0, -1: 0}
    for equation, trips in equations(traced_step(model, microbatches, microbatches)):
        if equation.primitive.name == "ppermute" and equation.invars[0].aval.ndim == 3:
            (step,) = {(to - source) % stages for source, to in equation.params["perm"]}
            sends[1 if step == 1 else -1] += trips
    ticks = chunks * microbatches + stages - 1
    assert list(sends.values()) == ([2 * ticks, 0] if stages == 2 else [ticks, ticks])
    assert idle_fraction(zoo.layout_of(model), microbatches) == pytest.approx((stages - 1) / ticks)


@pytest.mark.slow
def test_1f1bs_scratch_memory_does_not_grow_with_the_microbatches_as_gpipes_does():
    def growth(schedule):
        few, many = (scratch(f"pp=4,schedule={schedule}", m, rows=4 * m, seq=64, devices=4) for m in (4, 32))
        return many / few

    assert growth("1f1b") <= 1.2
    assert growth("gpipe") > 3


@pytest.mark.slow
def test_interleaving_keeps_no_copy_of_the_weights_for_each_tick():
    sizes = {"microbatches": 16, "rows": 16, "seq": 2, "devices": 2, "width": 256}
    assert scratch("pp=2,schedule=interleaved", **sizes) < 2.5 * scratch("pp=2", **sizes)


def test_a_stage_stores_only_its_own_layers_and_the_same_initial_values():
    model = zoo.load("gpt-nano", INTERLEAVED, **{**TINY, "layers": 8})
    expected = weights_of(zoo.load("gpt-nano", devices=jax.devices()[:1], **{**TINY, "layers": 8}))
    np.testing.assert_equal(weights_of(model), expected)
    shard = model.blocks.mlp.up.kernel[...].addressable_shards[0].data
    np.testing.assert_array_equal(shard, expected["blocks/mlp/up/kernel"][[0, 1, 4, 5], :8])


@pytest.mark.slow
def test_checkpoints_and_exports_hold_the_layers_in_order(tmp_path):
    def start(*layout):
        return zoo.Trainer(tiny(*layout, layers=4), optax.sgd(0.1, momentum=0.9))

    trainer, plain = start(INTERLEAVED), start("ddp", 1)
    trainer.step(make_batch())
    trainer.save(tmp_path / "a")
    zoo.export(trainer.model, tmp_path / "export")
    kernel = weights_of(trainer.model)["blocks/mlp/up/kernel"]
    np.testing.assert_array_equal(
        ocp.StandardCheckpointer().restore(tmp_path / "a/checkpoints/1/weights")["blocks"]["mlp"]["up"]["kernel"],
        kernel,
    )
    np.testing.assert_array_equal(
        load_file(tmp_path / "export/model.safetensors")["transformer.h.1.mlp.c_fc.weight"], kernel[1]
    )
    np.testing.assert_array_equal(
        weights_of(zoo.load(tmp_path / "export", INTERLEAVED))["blocks/mlp/up/kernel"], kernel
    )
    plain.restore(tmp_path / "a")
    trainer.restore(tmp_path / "a")
    for each in (plain, trainer):  # this step uses the momentum
        each.step(make_batch(seed=1))
    for path, x in weights_of(trainer.model).items():
        np.testing.assert_allclose(x, weights_of(plain.model)[path], atol=1e-6)


@pytest.mark.slow
def test_a_pipelined_model_can_be_called_evaluated_and_decoded():
    model, plain, batch = tiny(INTERLEAVED, layers=4), tiny(devices=1, layers=4), make_batch(8)
    np.testing.assert_allclose(model(batch["inputs"][:3, :5]), plain(batch["inputs"][:3, :5]), atol=1e-5)
    losses = [zoo.Trainer(m, optax.identity(), microbatches=2).evaluate([batch])["loss"] for m in (model, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    options = {"max_new_tokens": 12, "temperature": 0.05, "seed": 0}
    assert zoo.generate(model, [[1, 2], [3]], **options) == zoo.generate(plain, [[1, 2], [3]], **options)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_dropout_is_the_same_forward_and_backward_and_differs_by_microbatch_and_step(schedule):
    """The gradient must predict how the loss changes under the same masks."""

    def start():
        return tiny(f"pp=2,schedule={schedule}", 2, dropout=0.3)

    batch = make_batch(4)
    (loss, grads), moved = gradients(model := start(), batch, microbatches=4), start()
    assert gradients(model, batch, microbatches=4)[0] != loss
    step = 0.003 / (squares := sum(np.sum(g**2) for g in grads.values()))
    for path, x in variables(moved, nnx.Param).items():
        x[...] += step * grads[path]
    assert gradients(moved, batch, microbatches=4)[0] - loss == pytest.approx(step * squares, rel=0.05)
    twice = jax.tree.map(lambda x: np.concatenate([x[:1]] * 4), batch)
    only = [{**twice, "weights": twice["weights"] * (np.arange(4) == row)[:, None]} for row in (0, 1)]
    assert len({gradients(start(), each, microbatches=4)[0] for each in only}) == 2


@pytest.mark.slow
def test_a_run_prints_its_idle_fraction_and_learns_in_bfloat16(corpus, tmp_path, capsys):
    flags = ["--preset", "pp=2,dp=2,tp=2,schedule=1f1b,offload=1", "--microbatches", "4", "--set", "layers=2"]
    assert main(train(corpus, tmp_path, *flags, "--dtype", "bfloat16", "--param-dtype", "bfloat16", steps=12)) == 0
    assert "1f1b, 2 stages, idle 20.0%" in capsys.readouterr().out
    assert metrics(tmp_path)[-1]["val_loss"] < metrics(tmp_path)[0]["loss"] - 0.5


@pytest.mark.parametrize(
    ("preset", "message"),
    [
        ("pp=8", r"pp=8 does not divide the 4 layers .* work on these devices: 1, 2, 4\."),
        ("pp=4,dp=2,schedule=interleaved", r"with 2 chunks each .*: 1, 2\."),
        ("pp,schedule=gpip", "Did you mean 'gpipe'"),
        ("fsdp,schedule=1f1b", "no pipeline to schedule"),
        ("pp,schedule=interleaved,chunks=3", "with 3 chunks each"),
        ("pp,chunks=2", "needs schedule=interleaved"),
    ],
)
def test_layers_that_do_not_divide_are_refused_with_the_sizes_that_work(preset, message):
    with pytest.raises(zoo.ZooError, match=message):
        abstract(preset)


class Conditioned(nnx.Module):
    """Its blocks take a learned argument and a flag."""

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.mlp = zoo.layers.MLP(8, 8, rngs=rngs, std=0.5, out_std=0.5)

        def __call__(self, x, condition, flag, key):
            return x + self.mlp(x + condition) if flag else x

    def __init__(self, rngs, condition=lambda table: table[None]):
        self.embed, self.table = nnx.Embed(200, 8, rngs=rngs), nnx.Param(rngs.normal((16, 8)))
        self.blocks, self.condition = zoo.layers.stack(self.Block, 4, rngs), condition

    def __call__(self, inputs):
        x = zoo.layers.run_stack(self.blocks, self.embed(inputs), self.condition(self.table[...]), True, scan=True)
        return self.embed.attend(x)


@pytest.mark.parametrize("preset", ["pp=2,schedule=1f1b", slow("pp=2,schedule=interleaved,param_dtype=bfloat16")])
def test_a_learned_argument_and_a_penalty_on_the_layers_get_their_gradients(preset):
    def loss(model, batch):
        total, weight, _ = default_loss(model, batch)
        return (
            total + weight * sum((x**2).sum() for x in jax.tree.leaves(nnx.state(model, nnx.Param))) / 100,
            weight,
            {},
        )

    model = zoo.shard(lambda: Conditioned(nnx.Rngs(0)), preset, devices=jax.devices()[:2])
    plain = zoo.shard(lambda: Conditioned(nnx.Rngs(0)), devices=jax.devices()[:1])
    assign(plain, {path: jax.numpy.asarray(x, "float32") for path, x in weights_of(model).items()})
    assert_same_gradients(
        gradients(model, make_batch(8), loss=loss, microbatches=4), gradients(plain, make_batch(8), loss=loss)
    )


@pytest.mark.parametrize("rows", [8, 16])
def test_an_argument_that_a_pipeline_cannot_place_is_refused(rows):
    model = zoo.shard(lambda: Conditioned(nnx.Rngs(0), lambda table: table), "pp=2", devices=jax.devices()[:2])
    with pytest.raises(zoo.ZooError, match=r"cannot tell how to cut .* \(16, 8\)"):
        model(make_batch(rows)["inputs"])


def test_layers_that_the_model_loops_over_itself_are_not_interleaved():
    def build():
        return nnx.Dict(w=nnx.Param(jax.numpy.ones((4, 8)), out_sharding=("layers", None)))

    with pytest.raises(zoo.ZooError, match=r"zoo\.layers\.stack, and w is not"):
        zoo.shard(build, INTERLEAVED)
