"""Prompts with answers."""

import json

import numpy as np
import optax
import pytest
from helpers import abstract, tiny, write_tokenizer

import zoo
from zoo.cli import main
from zoo.data import Tokenizer, global_to_host
from zoo.data.chat import stop_tokens

PAIRS = [("ab" * (i % 4) + "?", str(i * 37)) for i in range(20)]
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}.{% endfor %}{{ '<a>' if add_generation_prompt }}"


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def pairs(tmp_path):
    return write(tmp_path / "pairs.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS])


def read(file, model=None, seq_len=16, **options):
    layout = zoo.layout_of(model or abstract())
    return zoo.data.text(file, layout, seq_len=seq_len, batch_size=8, split="all", repeat=False, **options)


def examples(batches):
    """Each example's whole text, and its targets that count."""
    for batch in map(global_to_host, batches):
        for inputs, targets, weights, segments in zip(
            *map(batch.get, ("inputs", "targets", "weights", "segments")), strict=True
        ):
            assert not weights[segments == 0].any()
            for own in (segments == number for number in range(1, segments.max() + 1)):
                yield bytes([inputs[own][0], *targets[own]]), bytes(targets[own & (weights == 1)].tolist())


def test_every_example_is_packed_once_and_only_its_answer_counts(pairs):
    expected = [(f"{prompt}{answer}".encode() + b"\xff", answer.encode() + b"\xff") for prompt, answer in PAIRS]
    assert sorted(examples(read(pairs))) == sorted(expected)
    assert read(pairs).records <= sum(len(text) - 1 for text, _ in expected) // 16 + 2


@pytest.mark.parametrize("name", ["gpt-nano", "llama-nano"])
def test_a_packed_batch_has_the_cross_entropy_of_its_examples_one_by_one(pairs, name):
    model, losses = tiny("hybrid", name=name, vocab_size=256), []
    for prompt, answer in PAIRS:
        ids = np.array([*(prompt + answer).encode(), 255])
        logits = np.asarray(model(np.pad(ids[:-1], (0, 17 - len(ids)))[None]))[0, : len(ids) - 1]
        losses += optax.softmax_cross_entropy_with_integer_labels(logits, ids[1:])[len(prompt) - 1 :].tolist()
    got = zoo.Trainer(model, optax.identity()).evaluate(read(pairs, model))
    assert (got["weight"], got["loss"]) == (len(losses), pytest.approx(np.mean(losses), rel=1e-5))


def test_messages_go_through_the_template_and_every_answer_counts(tmp_path):
    roles = ["system", "user", "assistant", "user", "assistant"]
    file = write(tmp_path / "a.jsonl", [{"messages": [{"role": r, "content": str(i)} for i, r in enumerate(roles)]}])
    batches = read(file, seq_len=32, tokenizer=Tokenizer().with_chat_template(TEMPLATE))
    assert list(examples(batches)) == [(b"<s>0.<u>1.<a>2.<u>3.<a>4.\xff", b"2.4.\xff")]


def test_the_special_token_that_ends_a_turn_ends_generation_too(tmp_path):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": 2, "content": "<end>", "special": True, **flags}]
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path / "words", ["<end>"], added_tokens=added))
    assert stop_tokens(tokenizer.with_chat_template(TEMPLATE.replace("}}.{%", "}}<end>{%"))) == [0, 2]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__base__.__subclasses__() }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{{ raise_exception('No such role') }}", "line 1: .*No such role"),
        ("{{ messages[-1].content }}", "rewrites earlier turns"),
    ],
)
def test_a_template_cannot_leave_its_sandbox_or_blur_the_answers(tmp_path, template, message):
    file = write(tmp_path / "a.jsonl", [{"messages": [{"role": r, "content": r} for r in ("user", "assistant")]}])
    with pytest.raises(zoo.ZooError, match=message):
        read(file, tokenizer=Tokenizer().with_chat_template(template))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a"}', "line 21 needs `prompt` and `completion`"),
        ('{"prompt": "a", "comp', "line 21 is not valid JSON"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "line 21 has no answer"),
        ('{"messages": ["a"]}', "line 21: `messages` must be"),
    ],
)
def test_a_bad_record_is_named_by_its_line(pairs, line, message):
    pairs.write_text(pairs.read_text() + line)
    with pytest.raises(zoo.ZooError, match=message):
        read(pairs)


@pytest.mark.slow
def test_a_run_says_how_many_examples_were_cut(pairs, tmp_path, capsys):
    flags = ["--set", "layers=1", "width=32", "--seq-len", "6", "--steps", "1", "--out", str(tmp_path / "run")]
    assert main(["train", "gpt-nano", "--data", str(pairs), *flags]) == 0
    cut, lost = sum(len(p + a) > 6 for p, a in PAIRS), sum(len(p) > 6 for p, _ in PAIRS)
    assert f"20 examples, packed; {cut} cut to 6 tokens, and {lost} left out" in capsys.readouterr().out
