"""Every architecture, from one row: parity with its original, contract 1, decoding, export and planning."""

import dataclasses
import functools
import math

import jax
import numpy as np
import optax
import pages
import pytest
from helpers import abstract, assert_same_gradients, gradients, image_batch, make_batch, tiny, weights_of
from programs import collectives, equations, traced_step
from references import compare, randomised, tensors_in, their_model

import zoo
from zoo.models.registry import ARCHITECTURES
from zoo.sharding.layout import bytes_per_device
from zoo.sharding.variables import values, variables

SHAPE = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 4}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
SHAPE |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
# Of its four waves, the scaling keeps one, blends one and slows two.
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
MULTIPLIERS = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2}


@dataclasses.dataclass(frozen=True)
class Row:
    """A size with `fields` that reach all its parts, and small configs of transformers' that do the same."""

    size: str
    fields: dict = dataclasses.field(default_factory=dict)
    theirs: tuple = ()


ROWS = {
    "gpt2": Row(
        "gpt-nano",
        theirs=({"vocab_size": 200, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 4, "eos_token_id": None},),
    ),
    "llama": Row(
        "llama-nano",
        {"head_dim": 12, "rope_factor": 8.0, "rope_original_len": 8},
        (
            {**SHAPE, "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3}},
            {**SHAPE, "head_dim": 12, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        ),
    ),
    "mixtral": Row("moe-nano", theirs=(SHAPE, {**SHAPE, "save_original_format": False})),
    "qwen3": Row(
        "qwen3-nano",
        {"head_dim": 12, "window": 5, "window_pattern": "GL"},
        (
            {**SHAPE, "head_dim": 12, "tie_word_embeddings": True},
            {**SHAPE, "head_dim": 8, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        ),
    ),
    "gemma3": Row(
        "gemma3-nano",
        {"head_dim": 12, "window": 5, "window_pattern": "LLG", "rope_scaling": "linear", "rope_factor": 4.0},
        (
            {**SHAPE, "head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 5, "num_hidden_layers": 7}
            | {"rope_parameters": GEMMA_ROPE},
        ),
    ),
    "granite": Row("granite-nano", theirs=({**SHAPE, **MULTIPLIERS},)),  # from docs/architectures.md
    "mixer": Row("mixer-nano"),  # hub/test_references.py compares it with timm
}
DECODERS = [name for name in ROWS if name != "mixer"]
# Between them: every mesh axis, every pipeline schedule, scanned and unrolled, and each remat policy.
LAYOUTS = {
    "dp=2,fsdp=2,tp=2,zero=1": "none",
    "pp=2,ep=2,fsdp=2,schedule=1f1b": "full",
    "pp=2,dp=4,zero=2,schedule=interleaved": "matmuls",
    "pp=2,cp=2,tp=2": "none",
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def granite(monkeypatch):
    pages.as_module("granite", pages.blocks("architectures.md", "python")[0], monkeypatch)


def small(name, *layout, **fields):
    return tiny(*layout, name=ROWS[name].size, **{"layers": 4, **ROWS[name].fields, **fields})


def batch_for(name):
    return make_batch(packed=True) if name in DECODERS else image_batch()


def only_fast(names, *fast):
    return [name if name in fast else slow(name) for name in names]


def test_every_architecture_has_a_row():
    assert ROWS.keys() == ARCHITECTURES.keys()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "index"), [(name, i) for name in ROWS for i in range(len(ROWS[name].theirs))])
def test_logits_gradients_greedy_tokens_and_the_round_trip_are_transformers(name, index, tmp_path):
    import torch
    import transformers

    settings = dict(ROWS[name].theirs[index])
    saving = {"max_shard_size": "30KB", "save_original_format": settings.pop("save_original_format", True)}
    config = transformers.AutoConfig.for_model(ARCHITECTURES[name].hub.model_type, **settings)
    theirs = randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    theirs.save_pretrained(tmp_path / "in", **saving)
    assert len(list(tmp_path.glob("in/*.safetensors"))) > 1
    model, batch = zoo.load(tmp_path / "in", "ep=2,tp=4", balance_coef=0), make_batch()

    prompt = batch["inputs"][:2, :7]
    greedy = theirs.generate(torch.tensor(prompt).long(), max_new_tokens=12, do_sample=False)[:, 7:]
    assert zoo.generate(model, prompt, max_new_tokens=12) == greedy.tolist()
    zoo.export(model, tmp_path / "same")
    assert tensors_in(tmp_path / "same") == tensors_in(tmp_path / "in")
    ids = torch.tensor(batch["inputs"]).long()
    reopened = their_model(tmp_path / "same", attn_implementation="eager")
    np.testing.assert_array_equal(reopened(ids).logits.detach(), theirs(ids).logits.detach())
    compare(model, theirs, batch, lambda model: model(ids).logits, their_model, tmp_path / "out")


@functools.cache
def on_one_device(name):
    return gradients(small(name, "ddp", 1, scan=False), batch_for(name))


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        (name, preset) if (name, preset) == ("gemma3", "pp=2,ep=2,fsdp=2,schedule=1f1b") else slow(name, preset)
        for name in ROWS
        for preset in LAYOUTS
        if name in DECODERS or "cp" not in preset
    ],
)
def test_a_layout_gives_one_devices_gradients(name, preset):
    got = gradients(small(name, preset, remat=LAYOUTS[preset]), batch_for(name), microbatches=2)
    assert_same_gradients(got, on_one_device(name))


@pytest.mark.parametrize("name", only_fast(DECODERS, "gemma3"))
def test_cached_decoding_of_unequal_prompts_gives_a_plain_calls_tokens(name):
    def lively(*layout):
        """With random norms and biases, a model gives the same token whatever it reads."""
        model = small(name, *layout, tied=False)
        for path, x in variables(model).items():
            if path.endswith("scale"):
                x[...] = 0 * x[...] + 1
            else:
                x[...] *= 0.1 if path.endswith("bias") else 2
        return model

    prompts, count, plain = [[5, 9, 1, 77, 3, 3], [8], [150, 2, 2]], 10, lively("ddp", 1)
    got = zoo.generate(lively("ep=2,tp=4"), prompts, max_new_tokens=count)
    assert len(set(np.ravel(got))) > 8
    for prompt, new in zip(prompts, got, strict=True):
        logits = plain([np.pad(prompt + new, (0, 16 - len(prompt) - count))])[0]
        assert logits.argmax(-1)[len(prompt) - 1 :][:count].tolist() == new


@pytest.mark.parametrize("name", only_fast(ROWS, "qwen3", "gemma3", "granite"))
def test_an_export_and_a_checkpoint_load_as_the_same_model(name, tmp_path):
    model = small(name, "ddp", 1)
    zoo.export(model, tmp_path / "exported")
    imported = zoo.load(tmp_path / "exported", "hybrid")
    zoo.save(imported, tmp_path / "saved")
    again = zoo.load(tmp_path / "saved", devices=jax.devices()[:1])
    assert again.spec == model.spec
    for path, x in weights_of(model).items():
        rows = slice(200) if path.endswith(("embedding/table", "head/table")) else slice(None)
        np.testing.assert_array_equal(weights_of(again)[path][rows], x[rows])


@pytest.mark.parametrize("name", ROWS)
def test_the_plan_counts_what_the_trainer_holds(name):
    size, fields = ROWS[name].size, ROWS[name].fields
    model = abstract("hybrid", name=size, **fields)
    trainer = zoo.Trainer(model, zoo.optimizer(model, learning_rate=optax.constant_schedule(1e-3)))
    (row,) = zoo.plan(size, set=fields, preset="hybrid", hardware="v5e-8")
    assert model.config.parameters == zoo.layout_of(model).parameters
    assert row["state_bytes"] == bytes_per_device((values(model), trainer.opt_state))


@pytest.mark.parametrize("name", only_fast([name for name in DECODERS if name != "mixtral"], "gemma3"))
def test_the_plan_counts_the_traced_steps_products_and_traffic(name):
    """Experts are left out: their loops go by the routing, so a trace does not show how often they run."""
    size, fields = ROWS[name].size, {**ROWS[name].fields, "width": 1024, "mlp_width": 2048, "head_dim": 256}
    model = abstract("ddp", 1, name=size, **fields)
    products = [(e, trips) for e, trips in equations(traced_step(model, 2)) if e.primitive.name == "dot_general"]
    flops = sum(
        2
        * trips
        * e.outvars[0].aval.size
        * math.prod(e.invars[0].aval.shape[d] for d in e.params["dimension_numbers"][0][0])
        for e, trips in products
    )
    assert 2 * model.config.flops_per_example(64) == pytest.approx(flops, rel=0.02)
    split = abstract("tp=2", 2, "bfloat16", name=size, **fields)
    (row,) = zoo.plan(size, set=fields, preset="tp=2", hardware="v5e-2", batch_size=64)
    assert row["ici_bytes"] == pytest.approx(sum(c.bytes for c in collectives(split, 64)) / 2, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["architectures.md", "tutorial.md"])
def test_the_commands_on_a_page_run(page, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_bytes(corpus.read_bytes())
    pages.as_module("sandwich", pages.blocks("tutorial.md", "python")[0], monkeypatch)
    pages.run_commands(page)
