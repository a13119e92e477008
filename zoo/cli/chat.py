"""`zoo chat`: a conversation on standard input and output."""

import bisect
import concurrent.futures
import contextlib
import sys
from typing import Any

import jax

import zoo
from zoo.cli.flags import Chat
from zoo.decoding.text_model import TextModel, read_prompt
from zoo.runtime.lockstep import on_first
from zoo.runtime.output import printable

Messages = list[dict[str, str]]

CLEAR = "/clear"
EXIT = "/exit"


def converse(model: Any, command: Chat, options: dict[str, Any]) -> Messages:
    """Answer each line until the input ends, and give the history. `options` are for `zoo.generate`."""
    text_model = TextModel.of(model, "A chat", command.tokenizer)
    opening = [] if command.system is None else [{"role": "system", "content": command.system}]
    trial = [*opening, {"role": "user", "content": "Hi"}]
    zoo.generate(model, trial, **{**options, "max_new_tokens": 0})  # it refuses what cannot work, before anyone types
    if sys.stdin.isatty():
        print(f"{CLEAR} forgets the conversation, Ctrl-C stops an answer, and {EXIT} or Ctrl-D ends.", file=sys.stderr)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # with it, `input` can edit and recall lines
    history: Messages = []
    start = 0  # of the messages that the model still sees
    answered = 0
    while (line := _next_line()) not in (None, EXIT):
        if line == CLEAR:
            history = []
            start = 0
        elif line:
            question = {"role": "user", "content": line}
            recent = _recent(text_model, opening, [*history[start:], question], command.max_new_tokens)
            if recent is None:
                continue
            history.append(question)
            start = len(history) - len(recent)
            if start:
                print(f"(The first {start} messages no longer fit the model's context.)", file=sys.stderr)
            seed = (options["seed"] + answered) % 2**32
            answer = _answer(model, [*opening, *recent], {**options, "seed": seed}, streams=not command.json)
            history.append({"role": "assistant", "content": answer})
            answered += 1
    return [*opening, *history]


def _recent(model: TextModel, opening: Messages, messages: Messages, new_tokens: int) -> Messages | None:
    """The latest turns that leave room for an answer. None if the model cannot even read the question."""
    room = model.context - min(new_tokens, model.context // 2)

    def fits(start: int) -> bool:
        return _length(model, [*opening, *messages[start:]]) <= room

    if fits(0):
        return messages
    length = _length(model, [*opening, messages[-1]])
    if length > model.context:
        print(f"(That makes {length:,} tokens, and the model reads {model.context:,}. Say less.)", file=sys.stderr)
        return None
    questions = range(0, len(messages), 2)
    return messages[questions[bisect.bisect_left(questions, True, hi=len(questions) - 1, key=fits)] :]


def _length(model: TextModel, messages: Messages) -> int:
    return len(model.ids(read_prompt(messages)))


def _answer(model: Any, messages: Messages, options: dict[str, Any], streams: bool) -> str:
    shown = printable if sys.stdout.isatty() else str
    pieces = []

    def show(_: int, piece: str) -> None:
        pieces.append(piece)
        if streams:
            print(shown(piece), end="", flush=True)

    try:
        zoo.generate(model, messages, **options, stream=show)
    except KeyboardInterrupt:
        if jax.process_count() > 1 or not sys.stdin.isatty():  # other hosts would go on; a script is to stop
            raise
    if streams:
        print(flush=True)
    return "".join(pieces)


def _next_line() -> str | None:
    """Process 0 reads it for all. They ask each second whether it is there, since one long wait would time out."""
    if jax.process_count() == 1:
        return _read_line()
    pool = concurrent.futures.ThreadPoolExecutor(1)
    reading = pool.submit(_read_line if jax.process_index() == 0 else lambda: None)
    pool.shutdown(wait=False)
    while not on_first(lambda: bool(concurrent.futures.wait([reading], timeout=1).done)):
        pass
    return on_first(reading.result)


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "").strip()
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise zoo.ZooError(f"The input is not {error.encoding} text. Convert it, such as with iconv.") from None
