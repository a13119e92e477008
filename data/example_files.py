"""The examples in files, as texts with their answers marked, and a count of what was left out or changed."""

import collections
from collections.abc import Iterator
from typing import Any

from zoo.data import framing
from zoo.data.chats import nulls, preferences, records
from zoo.data.chats.conversation import Completion, Conversation, Marked
from zoo.data.documents import Reader
from zoo.data.formats.base import Reading
from zoo.data.formats.streams import bad_text
from zoo.data.remote.paths import File
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError, counted, some

COUNTED = {
    "unwanted": ("records", "left out, with nothing to learn or marked as wrong"),
    "equal": ("pairs", "left out, whose answers are equal"),
    "unlearned": ("answers", "not learned"),
    "shortened": ("answers", "with reasoning or other words that the chat template drops"),
}


class ExampleReader:
    def __init__(self, reader: Reader, tokenizer: Tokenizer, reading: Reading) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._reader = reader
        self._tokenizer = tokenizer
        self._field = reading.field and reading.field.strip().casefold()
        self._pairs = reading.pairs
        self._unread: set[str] = set()
        self._of_messages: set[str] = set()  # fields that only the template could read

    def texts(self, path: File) -> Iterator[Marked]:
        """Of a pair, the chosen one and then the rejected."""
        for where, record in self._reader.records(path):
            if isinstance(record, dict) and not any(record.values()):
                self._reader.tally.empty += 1
                continue
            try:
                texts = self._texts(nulls.unfilled(record))
            except framing.SetupError:
                raise
            except ZooError as error:
                self._reader.refuse(f"{where}: {str(error).rstrip('.')}.")
                continue
            if not texts or not all(text.learned for text in texts):
                self.counts["unwanted"] += 1
            elif self._pairs and texts[0] == texts[1]:
                self.counts["equal"] += 1
            else:
                yield from texts

    def notes(self) -> list[str]:
        tally = self._reader.tally
        template = self._tokenizer.chat_template() or ""
        both = template + (self._tokenizer.chat_template(with_tools=True) or "")
        unread = sorted(self._unread | {name for name in self._of_messages if name not in both})
        notes = [
            f"{counted(self.counts[name], noun)} {fate}" for name, (noun, fate) in COUNTED.items() if self.counts[name]
        ]
        if tally.empty:
            notes.append(f"{tally.empty:,} empty")
        if tally.broken:
            notes.append(f"{tally.broken:,} broken skipped (first: {tally.first_broken})")
        if unread:
            notes.append(f"fields not read: {some(unread, 10)}")
        if self.counts["conversations"] and template.endswith(framing.PLAIN_TEMPLATE):
            notes.append("in the plain chat template, for want of the tokenizer's own")
        if self.counts["conversations"] and not framing.learns_to_stop(self._tokenizer):
            notes.append(
                "the chat template's marks leave out the end of an answer, so the model will not learn to stop"
            )
        return notes

    def _texts(self, record: Any) -> list[Marked]:
        if self._pairs:
            return [self._text(example, record) for example in preferences.read(record, self._unread)]
        example = records.read(record, self._field, self._unread)
        return [] if example is None else [self._text(example, record)]

    def _text(self, example: Conversation | Completion, record: Any) -> Marked:
        if isinstance(example, Conversation):
            self.counts["conversations"] += 1
            self._of_messages.update(example.variables, *(message.extras for message in example.messages))
        text = framing.marked(self._tokenizer, example, self.counts)
        if bad_text(text.text):
            _check_texts(record)
        return text


def _check_texts(value: Any) -> None:
    """The bytes' end-of-text is no character either, but that comes from the template."""
    if isinstance(value, str) and (bad := bad_text(value)):
        raise ZooError(f"it {bad[1]}")
    if isinstance(value, dict | list):
        for each in value.items() if isinstance(value, dict) else value:
            _check_texts(list(each) if isinstance(each, tuple) else each)
