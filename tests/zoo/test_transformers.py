"""The architecture against transformers' GPT-2."""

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
    return out


def test_logits_loss_and_gradients_are_gpt2s():
    import torch
    import transformers

    model, batch = tiny("hybrid"), make_batch()
    config = transformers.GPT2Config(vocab_size=200, n_positions=16, n_embd=32, n_layer=2, n_head=4)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    theirs.transformer.load_state_dict({name: torch.tensor(x) for name, x in to_gpt2(weights_of(model)).items()})
    inputs, targets, weights = (torch.tensor(batch[name]) for name in ("inputs", "targets", "weights"))
    logits = theirs(inputs.long()).logits
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets.long(), reduction="none")
    loss = (losses * weights).sum() / weights.sum()
    loss.backward()

    np.testing.assert_allclose(model(batch["inputs"]), logits.detach(), atol=1e-5)
    our_loss, grads = gradients(model, batch)
    expected = {name: x.grad.numpy() for name, x in theirs.transformer.named_parameters()}
    assert_same_gradients((our_loss, to_gpt2(grads)), (loss.item(), expected))
