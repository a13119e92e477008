"""How the costs of chats, long answers and stop texts grow: each at a size and at ten times that size."""

import argparse
import concurrent.futures
import contextlib
import io
import json
import multiprocessing
import pydoc_data.topics
import re
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import zoo
from zoo.data import Tokenizer

PROSE = " ".join(pydoc_data.topics.topics.values())
TEMPLATE = "{% for m in messages %}{{ m.role ~ ': ' ~ m.content ~ eos_token }}{% endfor %}"
TEMPLATE += "{{ 'assistant: ' if add_generation_prompt }}"
TIMED_MESSAGES = 10


def words() -> Tokenizer:
    """Byte-level BPE with 500 tokens."""
    bytes_alone = json.loads(Tokenizer().files()["tokenizer.json"])
    vocab = bytes_alone["model"]["vocab"]
    merges = []
    for word in re.findall(r"[a-z]{2,}", PROSE[:5000]):
        for length in range(2, len(word) + 1):
            if word[:length] not in vocab and len(vocab) < 500:
                vocab[word[:length]] = len(vocab)
                merges.append([word[: length - 1], word[length - 1]])
    bytes_alone["model"]["merges"] = merges
    bytes_alone["pre_tokenizer"] = {**bytes_alone["pre_tokenizer"], "use_regex": True}
    settings = {"eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
    return Tokenizer("words", 255, json.dumps(bytes_alone), json.dumps(settings))


def prose(length: int) -> str:
    return (PROSE * (length // len(PROSE) + 1))[:length]


def chat_message(turn: int) -> float:
    """The CPU seconds that `zoo chat` takes for a message at this turn, beside the model's own."""
    from zoo.cli import chat
    from zoo.cli.flags import Chat

    model = zoo.load("gpt-nano", layers=1, width=4, vocab_size=500, seq_len=256)
    model.tokenizer = words()
    times = []

    def answer(*_: object, **__: object) -> str:
        times.append(time.process_time())
        return prose(100)

    lines = io.StringIO("Tell me more about that, please.\n" * (turn + TIMED_MESSAGES))
    quiet = contextlib.redirect_stderr(io.StringIO())
    with mock.patch("sys.stdin", lines), mock.patch.object(chat, "_answer", answer), quiet:
        chat.converse(model, Chat(source="", max_new_tokens=64), {"seed": 0})
    return (times[-1] - times[-1 - TIMED_MESSAGES]) / TIMED_MESSAGES


def stop_texts(tokens: int) -> float:
    """The CPU seconds to look for stop texts in a row, and to stream it, a token at a time."""
    from zoo.decoding.output import Output

    tokenizer = words()
    ids = tokenizer.encode(prose(8 * tokens))[:tokens].tolist()
    output = Output(ids[:1], tokenizer, ["\n\nQuestion:", "The end."])
    began = time.process_time()
    for token in ids:
        output.extend([token], [], tokens)
        output.unsent()
    assert len(output.new) == tokens
    return time.process_time() - began


def long_answer_time(characters: int) -> float:
    """The CPU seconds to prepare a chat with one answer of this length."""
    return _prepare_long_answer(characters)[0]


def long_answer_memory(characters: int) -> float:
    """The megabytes that this adds to a process's peak."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_prepare_long_answer, characters).result()[1]


def _prepare_long_answer(characters: int) -> tuple[float, float]:
    tokenizer = words()
    with tempfile.TemporaryDirectory() as folder:
        for length in (100, characters):  # the first loads the code
            messages = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": prose(length)}]
            file = Path(folder, f"{length}.jsonl")
            file.write_text(json.dumps({"messages": messages}))
            del messages
            began, peak = time.process_time(), _peak_megabytes()
            zoo.data.prepare(file, Path(folder, f"prepared-{length}"), tokenizer)
        return time.process_time() - began, _peak_megabytes() - peak


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts kilobytes


class Case(NamedTuple):
    cost: Callable[[int], float]
    unit: str
    size: int
    tiny_size: int
    linear: int  # the ratio if the whole job's cost is in proportion to its size


CASES = (
    Case(chat_message, "s", 100, 5, 1),
    Case(stop_texts, "s", 4000, 100, 10),
    Case(long_answer_time, "s", 500_000, 20_000, 10),
    Case(long_answer_memory, "MB", 500_000, 50_000, 10),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs, in a few seconds")
    tiny = parser.parse_args().tiny
    print(f"{'case':<20}{'size':>10}{'cost':>12}{'at 10x':>12}{'ratio':>8}{'if linear':>11}")
    for case in CASES:
        size = case.tiny_size if tiny else case.size
        small, large = case.cost(size), case.cost(10 * size)
        costs = "".join(f"{f'{cost:.3g} {case.unit}':>12}" for cost in (small, large))
        ratio = f"{large / small:.1f}" if small else "-"
        print(f"{case.cost.__name__:<20}{size:>10,}{costs}{ratio:>8}{case.linear:>11}", flush=True)


if __name__ == "__main__":
    main()
