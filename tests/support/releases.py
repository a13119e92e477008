"""What a release stored and offered, recorded with that release's own code.

To record one, with its commit checked out in RELEASE and an empty folder whose name gives nothing away:

    PYTHONPATH=RELEASE python tests/support/releases.py /example tests/released/COMMIT
"""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import shutil
import signal
import sys
import zlib
from pathlib import Path
from unittest import mock

import numpy as np

import zoo
from zoo.cli import main
from zoo.models.registry import MODELS

STEPS, STOPPED_AT = 8, 4
DECODER = "--set layers=2 width=16 mlp_width=16 seq_len=16"
SHARED = f"--batch-size 8 --lr 0.02 --warmup 1 --steps {STEPS}"
RUNS = {
    "dropout": f"gpt-nano --preset fsdp --data text.txt {DECODER} dropout=0.2 attention_dropout=0.2",
    "experts": f"moe-nano --preset ep --data examples.jsonl {DECODER} mlp_width=8 seq_len=32",
    "mixer": "mixer-nano --preset hybrid --data images.npz --set layers=2 width=16 image_size=8 patch_size=4",
    "muon": f"llama-nano --preset zero1 --data text.txt:2 prepared:1 --optimizer muon --schedule wsd {DECODER}",
    "bfloat16": f"llama-nano --preset zero2 --data prepared --param-dtype bfloat16 {DECODER} tied=false",
    "bos": f"llama-nano --preset tp --data text.txt --tokenizer tokenizer {DECODER} vocab_size=32",
    "lora": "base --preset fsdp --data examples.jsonl --lora 2",
    "imported": "exported --preset ddp --data text.txt --lora 2",
}
COMMANDS = ("list", "train", "eval", "generate", "predict", "export", "prepare", "bench", "plan", "verify")
# The members that the docs describe, beyond each class's constructor and call.
MEMBERS = {
    "Trainer": "step evaluate save wait restore lower model opt_state steps",
    "Decoder": "__call__ loss config tokenizer train eval",
    "Mixer": "__call__ config train eval",
    "Layout": "mesh dtype replicas parameters batch_sharding params",
    "Placement": "shape axes storage compute update replicated",
    "Batches": "get_state set_state classes tokenizer",
    "Tokenizer": "load encode decode eot vocab_size",
}


def command(name):
    return ["train", *RUNS[name].split(), *SHARED.split(), "--out", f"runs/{name}"]


def losses(run):
    rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return [row["loss"] for row in rows] + [rows[-1].get("val_loss")]


def some_logits(source):
    model = zoo.load(source)
    if hasattr(model.config, "image_size"):
        return np.asarray(model(np.arange(8 * 8 * 3, dtype=np.uint8).reshape(1, 8, 8, 3)))[0].tolist()
    return np.asarray(model([[3, 1, 4, 1, 5, 9, 2, 6]]))[0, -1, :8].tolist()


def parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name, "default": None if p.default is p.empty else repr(p.default)}
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """For each public name: the parameters of a function or method, and None for anything else."""
    found = {}
    for package in (zoo, zoo.data, zoo.layers, zoo.sharding):
        for name in package.__all__:
            value, full = getattr(package, name), f"{package.__name__}.{name}"
            found[full] = parameters(value) if inspect.isfunction(value) else None
            for method in ("__init__", "__call__") if inspect.isclass(value) else ():
                if inspect.isfunction(own := getattr(value, method)) and name not in ("Layout", "Placement"):
                    found[f"{full}.{method}"] = parameters(own)
    for kind, value in _instances().items():
        for name in MEMBERS[kind].split():
            member = getattr(value, name)
            found[f"{kind}.{name}"] = parameters(member) if inspect.ismethod(member) else None
    return found


def _instances():
    model = zoo.load("gpt-nano", layers=1, width=16)
    layout = zoo.layout_of(model)
    return {
        "Trainer": zoo.Trainer(model, zoo.optimizer(model)),
        "Decoder": model,
        "Mixer": zoo.load("mixer-nano", layers=1, width=16),
        "Layout": layout,
        "Placement": layout.params["embedding/table"],
        "Batches": zoo.data.text(__file__, layout, seq_len=8, batch_size=8),
        "Tokenizer": zoo.data.Tokenizer(),
    }


def flags(name):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([name, "--help"])
    return sorted(set(re.findall(r"(?m)(?:^\W{1,3}|, )(--[a-z][a-z-]*)", out.getvalue())))


def named_model(name):
    """Its config, and the shape and logical axes of each parameter."""
    (row,) = zoo.plan(name, hardware="v5e-1", preset="ddp")
    config = MODELS[name].config
    return {
        "config": dataclasses.asdict(config),
        "parameters": {p["path"]: [p["shape"], p["axes"]] for p in row["parameters"]},
    }


def initial_weights(name):
    """Each parameter's product with a fixed unit vector, for seed 7. Any other values would give another."""
    model, found = zoo.load(name, seed=7, layers=2), {}
    for path in zoo.layout_of(model).params:
        value = model
        for key in path.split("/"):
            value = getattr(value, key)
        weights = np.asarray(value[...], np.float64).ravel()
        probe = np.sin(np.arange(weights.size) * 0.7 + zlib.crc32(path.encode()))
        found[path] = float(weights @ probe / np.linalg.norm(probe))
    return found


def _write_inputs():
    animals = ["cat", "dog", "fox", "heron", "newt"]
    verbs = ["sees", "follows", "greets"]
    lines = [f"the {animals[i % 5]} {verbs[i % 3]} the {animals[i * i % 7 % 5]} {i % 11}" for i in range(120)]
    Path("text.txt").write_text("\n".join(lines) + "\n")
    examples = [{"prompt": f"{i} x {i % 7} =", "completion": f" {i * (i % 7)}"} for i in range(120)]
    Path("examples.jsonl").write_text("".join(json.dumps(example) + "\n" for example in examples))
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
    shape = {"layers": 2, "width": 16, "mlp_width": 16, "seq_len": 16}
    zoo.save(zoo.load("gpt-nano", seed=1, **shape), "base")
    zoo.export(zoo.load("llama-nano", seed=2, **shape), "exported", dtype="bfloat16", tokenizer="bytes")


def _record_run(name):
    """The losses of the unbroken run. What stays in its folder is that run, stopped half-way by SIGTERM."""
    assert main(command(name)) == 0
    unbroken = losses(f"runs/{name}")
    shutil.rmtree(f"runs/{name}")
    step = zoo.Trainer.step

    def signalled(trainer, batch):
        if trainer.steps + 2 == STOPPED_AT:  # the next batch has been drawn already
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, batch)

    with mock.patch.object(zoo.Trainer, "step", signalled), contextlib.suppress(SystemExit):
        main(command(name))
    assert os.listdir(f"runs/{name}/checkpoints") == [str(STOPPED_AT)]
    return {"losses": unbroken, "logits": some_logits(f"runs/{name}")}


def _record(scratch, out):
    zoo.simulate(8)
    with contextlib.chdir(scratch):
        _write_inputs()
        results = {name: _record_run(name) for name in RUNS}
        results["base"] = {"logits": some_logits("base")}
    shutil.copytree(scratch, out / "stored")
    interface = {
        "signatures": signatures(),
        "flags": {name: flags(name) for name in COMMANDS},
        "presets": zoo.list_presets(),
        "models": {name: named_model(name) for name in zoo.list_models()},
        "initial_weights": {name: initial_weights(name) for name in zoo.list_models() if name.endswith("-nano")},
    }
    for name, content in {"results": results, "interface": interface}.items():
        lines = [f"{json.dumps(key)}: {_rows(value)}" for key, value in content.items()]
        (out / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _rows(value):
    if not isinstance(value, dict):
        return json.dumps(value)
    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in value.items()) + "\n}"


if __name__ == "__main__":
    _record(Path(sys.argv[1]), Path(sys.argv[2]).absolute())
