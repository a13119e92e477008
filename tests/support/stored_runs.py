"""The runs that a release stores, and their inputs. Each starts, and later resumes, in the working folder."""

import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
import stores

import zoo
from zoo.cli import main
from zoo.models import Architecture, DecoderConfig, Size, config_of, register_architecture

DECODER = "--set layers=2 width=16 mlp_width=16 seq_len=16"
CHATS = "--chat-template chat.jinja --set layers=2 width=16 mlp_width=16 seq_len=48"
SHARED = "--batch-size 8 --lr 0.02 --warmup 1 --steps 8"
LATENT = {"layers": 3, "width": 16, "mlp_width": 16, "seq_len": 16, "kv_rank": 8, "query_rank": 8, "expert_width": 8}
COMMANDS = {
    "dropout": f"gpt-nano --preset fsdp --data text.txt {DECODER} dropout=0.2 attention_dropout=0.2",
    "experts": f"moe-nano --preset ep --data examples.jsonl {DECODER} mlp_width=8 seq_len=32",
    "mixer": "mixer-nano --preset hybrid --data images.npz --set layers=2 width=16 image_size=8 patch_size=4",
    "muon": f"llama-nano --preset zero1 --data text.txt:2 prepared:1 --optimizer muon --schedule wsd {DECODER}",
    "bfloat16": f"llama-nano --preset zero2 --data prepared --param-dtype bfloat16 {DECODER} tied=false",
    "bos": f"llama-nano --preset tp --data text.txt --tokenizer tokenizer {DECODER} vocab_size=32",
    "lora": "base --preset fsdp --data examples.jsonl --lora 2",
    "imported": "exported --preset ddp --data text.txt --lora 2",
    "chats": f"llama-nano --data chats.jsonl {CHATS}",
    "named_split": f"llama-nano --data chats.jsonl --val-data other_chats.jsonl {CHATS}",
    "pairs": "base --objective dpo --data pairs.jsonl",
    "dpo_lora": "base --objective dpo --data prepared_pairs --lora 2",
    "distill": f"gpt-nano --objective distill --teacher base --data text.txt {DECODER}",
    "mix": f"gpt-nano --data text.txt:3 documents.jsonl:1 {DECODER}",
    "frozen": "latent --data text.txt --freeze blocks/mlp/* blocks/-1:/attention",
    "targets": "latent_adapted --data text.txt",
    "alternating": "alternating-nano --data text.txt",
    "bucket": f"gpt-nano --data gs://bucket/tokens.bin --val-data held.bin {DECODER}",
}
BRANCH = "runs/dropout/checkpoints/4 --branch --seq-len 8 --schedule linear --steps 12"
SHAPE = {"layers": 2, "width": 16, "mlp_width": 16, "seq_len": 16}
NAMES = (*COMMANDS, "branch", "loader", "live_vit")
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlternatingConfig(DecoderConfig):
    def block(self, layer):
        block = super().block(layer)
        return dataclasses.replace(block, norm_after=self.norm_spec()) if layer % 2 else block


def register():
    nano = AlternatingConfig(**{**config_of("llama-nano").fields(), **SHAPE, "layers": 4})
    register_architecture(Architecture("alternating", AlternatingConfig, sizes={"alternating-nano": Size(nano)}))


def train(name):
    out = f"runs/{name}"
    shared = {"lr": 0.02, "warmup": 1, "steps": 8, "out": out}
    rng = np.random.default_rng(0)
    if name == "loader":
        batches = [(ids[:, :-1], ids[:, 1:]) for ids in rng.integers(97, 110, (5, 8, 17), np.int32)]
        zoo.train("gpt-nano", set=SHAPE, data=batches, val_data="documents.jsonl", **shared)
    elif name == "live_vit":
        batches = [(x, np.arange(8) % 3) for x in rng.integers(0, 256, (5, 8, 8, 8, 3), np.uint8)]
        shape = {"layers": 2, "width": 16, "mlp_width": 16, "image_size": 8, "patch_size": 4, "classes": 3}
        zoo.train(zoo.load("vit-nano", **shape, resize="stretch"), data=batches, **shared)
    elif name == "bucket":
        with stores.serve(os.devnull) as store, pytest.MonkeyPatch.context() as patch:
            stores.use(store, patch)
            store.put("tokens.bin", stores.Sparse(2**24 + 2**21))
            _command(f"{COMMANDS[name]} {SHARED} --out {out}")
    else:
        _command(f"{BRANCH} --out {out}" if name == "branch" else f"{COMMANDS[name]} {SHARED} --out {out}")


def _command(flags):
    assert main(["train", *flags.split()]) == 0


def losses(run):
    rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return [row["loss"] for row in rows] + [rows[-1].get("val_loss")]


def some_logits(source):
    model = zoo.load(source)
    if hasattr(model.config, "image_size"):
        return np.asarray(model(np.arange(8 * 8 * 3, dtype=np.uint8).reshape(1, 8, 8, 3)))[0].tolist()
    return np.asarray(model([[3, 1, 4, 1, 5, 9, 2, 6]]))[0, -1, :8].tolist()


def _write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def _chat(i):
    return {"messages": [{"role": "user", "content": f"{i} + 2?"}, {"role": "assistant", "content": f"{i + 2}."}]}


def write_inputs():
    animals = ["cat", "dog", "fox", "heron", "newt"]
    verbs = ["sees", "follows", "greets"]
    lines = [f"the {animals[i % 5]} {verbs[i % 3]} the {animals[i * i % 7 % 5]} {i % 11}" for i in range(120)]
    Path("text.txt").write_text("\n".join(lines) + "\n")
    _write_lines("documents.jsonl", ({"text": line.title()} for line in lines))
    examples = [{"prompt": f"{i} x {i % 7} =", "completion": f" {i * (i % 7)}"} for i in range(120)]
    _write_lines("examples.jsonl", examples)
    _write_lines(
        "pairs.jsonl", ({"prompt": x["prompt"], "chosen": x["completion"], "rejected": " ?"} for x in examples)
    )
    _write_lines("chats.jsonl", map(_chat, range(120)))
    _write_lines("other_chats.jsonl", map(_chat, range(200, 216)))
    Path("chat.jinja").write_text(TEMPLATE)
    np.arange(200, dtype="<u2").tofile("held.bin")
    labels = np.arange(60) % 3
    pixels = np.random.default_rng(0).integers(0, 120, (60, 10, 10, 3)) + 100 * np.eye(3, dtype=int)[labels, None, None]
    np.savez_compressed("images.npz", images=pixels.astype(np.uint8), labels=labels)

    words = ["</s>", "<s>", "<unk>", "the", *animals, *verbs, *map(str, range(11))]
    begin, text = ({"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}})
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [begin, text],
            "pair": [begin, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(words)}, "unk_token": "<unk>"},
    }
    Path("tokenizer").mkdir()
    Path("tokenizer/tokenizer.json").write_text(json.dumps(definition))
    assert zoo.data.Tokenizer.load("tokenizer").prefix == (1,)

    zoo.data.prepare("examples.jsonl", "prepared", field="prompt")
    zoo.data.prepare("pairs.jsonl", "prepared_pairs", pairs=True)
    zoo.save(zoo.load("deepseek-nano", seed=3, **LATENT), "latent")
    zoo.save(zoo.lora(zoo.load("latent"), 2, targets=["blocks/-2:/attention"]), "latent_adapted")
    zoo.doctor(save_chips="chips.toml")
    zoo.save(zoo.load("gpt-nano", seed=1, **SHAPE), "base")
    zoo.export(zoo.load("llama-nano", seed=2, **SHAPE), "exported", dtype="bfloat16", tokenizer="bytes")
