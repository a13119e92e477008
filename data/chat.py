"""Conversations as text, through a tokenizer's chat template. The template is a stranger's code, so it is sandboxed."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jinja2.ext
import jinja2.sandbox

from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError

Messages = Sequence[Mapping[str, Any]]


def render(tokenizer: Tokenizer, messages: Messages, **options: Any) -> str:
    template, tokens = tokenizer.chat
    tokens = {**dict.fromkeys(("bos_token", "eos_token"), tokens.get("eos_token", "")), **tokens}  # as GPT-2 has it
    if template is None:
        raise ZooError(
            f"The tokenizer {tokenizer.name} has no chat template. Train with --chat-template FILE.jinja, or use "
            "prompt and completion."
        )
    try:
        return _compile(template).render(messages=messages, **{"tools": None, "documents": None, **options}, **tokens)
    except Exception as error:  # a template can raise anything
        raise ZooError(f"The chat template of {tokenizer.name} failed: {type(error).__name__}: {error}") from None


def turns(tokenizer: Tokenizer, messages: Messages, tools: Any = None) -> list[str]:
    """The conversation in pieces that alternate between what the model is given and what it answers."""
    pieces = []
    text = ""
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index:
            for stop, asks in ((index, True), (index + 1, False)):
                longer = render(tokenizer, messages[:stop], add_generation_prompt=asks, tools=tools)
                if not longer.startswith(text):
                    raise ZooError("The chat template rewrites earlier turns, so the answers cannot be told apart.")
                pieces.append(longer[len(text) :])
                text = longer
    return pieces


@functools.lru_cache(maxsize=4)
def stop_tokens(tokenizer: Tokenizer) -> list[int]:
    """End-of-text, and the special token that the template ends an answer with, if it has another."""
    with contextlib.suppress(ZooError):
        _, answer = turns(tokenizer, [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Yes"}])
        added = {token["id"] for token in json.loads(tokenizer.definition or "{}").get("added_tokens", ())}
        ending = [token for token in tokenizer.encode(answer.rpartition("Yes")[2]).tolist() if token in added]
        return sorted({tokenizer.eot, *ending[:1]})
    return [tokenizer.eot]


class _Generation(jinja2.ext.Extension):
    """transformers marks answers with this tag, which prints its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=4)
def _compile(template: str) -> jinja2.Template:
    """There is no `strftime_now`: with today's date in it, the data would change overnight and not resume."""
    extensions = [jinja2.ext.loopcontrols, _Generation]
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **how: json.dumps(
        value, ensure_ascii=ensure_ascii, **how
    )
    return sandbox.from_string(template, globals={"raise_exception": _refuse})
