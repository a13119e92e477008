"""Patterns on a model with several stacks: deepseek-nano has one dense layer, and then four with experts."""

import dataclasses

import optax
import pytest
from flax import nnx
from helpers import LATENT, abstract, tiny

import zoo
from zoo.checkpoints.reader import weight_shapes
from zoo.models.adapters import LoRA, attach
from zoo.sharding.patterns import matching, upgraded
from zoo.sharding.traits import traits_of
from zoo.sharding.variables import variables
from zoo.sources.source import Source

DEPTHS = {"head": None, "blocks/a": 2, "blocks/dense": 2, "blocks_1/a": 3, "blocks_2/a": 1, "blocks_2/dense": 1}
EVERY_A = dict.fromkeys(["blocks/a", "blocks_1/a", "blocks_2/a"])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("blocks/a", EVERY_A),
        ("(head|blocks)/a", EVERY_A),
        ("^(?!blocks/)", {"head": None}),
        ("blocks/-2:/a", {"blocks_1/a": (2,), "blocks_2/a": None}),
        ("blocks/1:3/a", {"blocks/a": (1,), "blocks_1/a": (0,)}),
        ("blocks/-1/dense", {"blocks_2/dense": None}),
        ("blocks_1/-1", {"blocks_1/a": (2,)}),
        ("blocks_0", {"blocks/a": None, "blocks/dense": None}),
    ],
)
def test_blocks_and_its_numbers_span_all_stacks(pattern, expected):
    assert matching([pattern], DEPTHS, "path") == expected


@pytest.mark.parametrize(
    ("stored", "meant"),
    [
        ("blocks/a", {"blocks/a": None}),
        ("blocks/-1/a", {"blocks/a": (1,)}),
        ("(blocks|head)/a", {"blocks/a": None}),
        ("blocks/dense|blocks_1/a", {"blocks/dense": None, "blocks_1/a": None}),
        ("blocks.*/a", EVERY_A),
        ("^(?!blocks/)", dict.fromkeys(["head", "blocks_1/a", "blocks_2/a", "blocks_2/dense"])),
    ],
)
def test_a_stored_pattern_keeps_its_meaning(stored, meant):
    assert matching(upgraded([stored]), DEPTHS, "path") == meant
    assert upgraded(upgraded([stored])) == upgraded([stored], DEPTHS)
    assert upgraded([stored], ["head", "blocks/a"]) == (stored,)


def adapted_layers(settings):
    model = abstract(devices=1, name="deepseek-nano")
    attach(model, settings)
    factors = variables(model, nnx.LoRAParam)
    return model, {(path.partition("/")[0], traits_of(x).adapter_layers) for path, x in factors.items()}


def test_targets_pick_the_last_layers_and_stored_ones_the_adapters_that_they_had():
    settings = LoRA.of(2, targets=["blocks/-2:/attention"])
    model, layers = adapted_layers(settings)
    assert layers == {("blocks_1", (2, 3))}
    shapes = {"weights": weight_shapes(model)}
    assert LoRA.of_checkpoint({"lora": settings.to_store(), "shapes": shapes}) == settings
    first_release = LoRA.of_checkpoint({"lora": dataclasses.asdict(settings), "shapes": shapes})
    assert adapted_layers(first_release)[1] == {("blocks", None)}


def test_a_checkpoint_opens_with_the_targets_that_it_was_saved_with(tmp_path):
    model = zoo.lora(tiny(devices=1, **LATENT, layers=3), 2, targets="blocks/-1/attention/out")
    zoo.save(model, tmp_path / "saved")
    assert Source.find(tmp_path / "saved", {}).lora == LoRA(2, 4.0, ("blocks/-1/attention/out",))


def test_freezing_the_mlps_freezes_the_experts_too():
    trainer = zoo.Trainer(abstract(devices=1, name="deepseek-nano"), optax.trace(0.9), freeze="blocks/mlp/*")
    trained = trainer.opt_state.trace
    assert ["mlp" in trained[stack] for stack in ("blocks", "blocks_1")] == [False, False]
    assert "attention" in trained["blocks_1"]
