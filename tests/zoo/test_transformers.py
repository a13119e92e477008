"""The decoders against transformers' own."""

import numpy as np
import pytest
from helpers import TINY, assert_same_gradients, gradients, make_batch, tiny, weights_of

pytestmark = pytest.mark.slow


def to_gpt2(w):
    width = TINY["width"]
    out = {"wte.weight": w["embedding/table"][: TINY["vocab_size"]], "wpe.weight": w["positions/table"]}
    out |= {"ln_f.weight": w["norm/scale"], "ln_f.bias": w["norm/bias"]}
    for layer in range(TINY["layers"]):
        for theirs, ours in {"ln_1": "attention_norm", "ln_2": "mlp_norm"}.items():
            out[f"h.{layer}.{theirs}.weight"] = w[f"blocks/{ours}/scale"][layer]
            out[f"h.{layer}.{theirs}.bias"] = w[f"blocks/{ours}/bias"][layer]
        linear = {
            "attn.c_attn": (width, ["attention/query", "attention/key", "attention/value"]),
            "attn.c_proj": (width, ["attention/out"]),
            "mlp.c_fc": (width, ["mlp/up"]),
            "mlp.c_proj": (4 * width, ["mlp/down"]),
        }
        for theirs, (rows, parts) in linear.items():
            out[f"h.{layer}.{theirs}.weight"] = np.hstack(
                [w[f"blocks/{p}/kernel"][layer].reshape(rows, -1) for p in parts]
            )
            out[f"h.{layer}.{theirs}.bias"] = np.hstack([w[f"blocks/{p}/bias"][layer].ravel() for p in parts])
    return {f"transformer.{name}": x for name, x in out.items()}


def compare(model, theirs, rename):
    import torch

    batch, weights, params = make_batch(), rename(weights_of(model)), dict(theirs.eval().named_parameters())
    assert params.keys() == weights.keys()
    with torch.no_grad():
        for name, x in weights.items():
            params[name].copy_(torch.tensor(x))
    logits = theirs(torch.tensor(batch["inputs"]).long()).logits
    losses = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(batch["targets"]).long(), reduction="none")
    loss = (losses * torch.tensor(batch["weights"])).sum() / batch["weights"].sum()
    loss.backward()

    np.testing.assert_allclose(model(batch["inputs"]), logits.detach(), atol=1e-5)
    our_loss, grads = gradients(model, batch)
    assert_same_gradients((our_loss, rename(grads)), (loss.item(), {n: x.grad.numpy() for n, x in params.items()}))


def test_logits_loss_and_gradients_are_gpt2s():
    import transformers

    config = transformers.GPT2Config(vocab_size=200, n_positions=16, n_embd=32, n_layer=2, n_head=4)
    compare(tiny("hybrid"), transformers.GPT2LMHeadModel(config), to_gpt2)


def to_llama(w, tied):
    """Our weights or gradients under transformers' names, where matrices are [out, in]."""
    width, vocab = TINY["width"], TINY["vocab_size"]
    out = {"model.embed_tokens.weight": w["embedding/table"][:vocab], "model.norm.weight": w["norm/scale"]}
    out |= {} if tied else {"lm_head.weight": w["head/table"][:vocab]}
    for layer in range(TINY["layers"]):
        p = {path.removeprefix("blocks/"): x[layer] for path, x in w.items() if path.startswith("blocks/")}
        own = {
            "input_layernorm.weight": p["attention_norm/scale"],
            "post_attention_layernorm.weight": p["mlp_norm/scale"],
        }
        for name in ("query", "key", "value"):
            own[f"self_attn.{name[0]}_proj.weight"] = p[f"attention/{name}/kernel"].reshape(width, -1).T
        own["self_attn.o_proj.weight"] = p["attention/out/kernel"].reshape(-1, width).T
        if "mlp/router" in p:
            own["mlp.gate.weight"] = p["mlp/router"].T
            own["mlp.experts.gate_up_proj"] = np.concatenate([p["mlp/gate"], p["mlp/up"]], -1).mT
            own["mlp.experts.down_proj"] = p["mlp/down"].mT
        else:
            own |= {f"mlp.{name}_proj.weight": p[f"mlp/{name}/kernel"].T for name in ("gate", "up", "down")}
        out |= {f"model.layers.{layer}.{name}": x for name, x in own.items()}
    return out


@pytest.mark.parametrize(("kind", "tied"), [("Llama", True), ("Llama", False), ("Mixtral", False)])
def test_logits_loss_and_gradients_are_llamas_and_mixtrals(kind, tied):
    import transformers

    rope = {"rope_type": "default", "rope_theta": 100.0}
    ours = {"name": "moe-nano", "balance_coef": 0, "z_coef": 0}
    if kind == "Llama":  # Of its four waves, the scaling keeps one, blends one and slows two.
        scaling = {
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        }
        rope |= {"rope_type": "llama3", **scaling}
        ours = {"name": "llama-nano", "rope_factor": 8.0, "rope_original_len": 32}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=200,
        hidden_size=32,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        tie_word_embeddings=tied,
        rope_parameters=rope,
    )
    theirs = getattr(transformers, f"{kind}ForCausalLM")(config)
    compare(tiny("ep=2,tp=4", tied=tied, rope_theta=100.0, **ours), theirs, lambda w: to_llama(w, tied))
