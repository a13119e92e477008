"""The byte tokenizer and Hugging Face tokenizers, behind one small interface."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from zoo.data.download import TOKENIZER_FILES, download
from zoo.errors import ZooError
from zoo.files import PathLike, read_text

ALIASES = {"gpt2": "openai-community/gpt2"}
BYTE_EOT = 0xFF  # never occurs in UTF-8
USUAL_EOTS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Text to token ids and back.

    `definition` is the content of a tokenizer.json; without one, tokens are bytes. `settings` is that of a
    tokenizer_config.json, with the special tokens and the chat template.
    """

    name: str = dataclasses.field(default="bytes", compare=False)
    eot: int = BYTE_EOT
    definition: str | None = dataclasses.field(default=None, repr=False)
    settings: str = dataclasses.field(default="{}", repr=False)

    @classmethod
    def load(cls, source: "PathLike | Tokenizer") -> "Tokenizer":
        """From "bytes", a Hub repository's name, a tokenizer.json, or a folder that holds one."""
        if isinstance(source, Tokenizer):
            return source
        if not isinstance(source, str | os.PathLike):
            raise ZooError(f"A tokenizer is 'bytes', a Hub name or a path; found a {type(source).__name__}.")
        name = os.fspath(source)
        if name == "bytes":
            return cls()
        file = _locate(name)
        try:
            definition = read_text(file, "tokenizer")
            config = _read_settings(file.parent)
        except (ValueError, TypeError) as error:
            raise ZooError(f"Cannot read the tokenizer {name}: {error}") from None
        engine = _compile(name, definition)
        for token in [*(_content(config.get(key)) for key in ("eos_token", "sep_token")), *USUAL_EOTS]:
            if token and engine.token_to_id(token) is not None:
                return cls(name, engine.token_to_id(token), definition, json.dumps({**config, "eos_token": token}))
        raise ZooError(f"The tokenizer {name} has no end-of-text token. Set eos_token in its tokenizer_config.json.")

    @functools.cached_property
    def vocab_size(self) -> int:
        return 256 if self.definition is None else max(self._engine.get_vocab().values()) + 1

    @functools.cached_property
    def digest(self) -> str:
        """Equal for tokenizers that give equal ids, wherever they came from."""
        content = [self.eot, self.definition and json.loads(self.definition)]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def prefix(self) -> tuple[int, ...]:
        """What it would put before a text, such as Llama's beginning-of-text."""
        if self.definition is None:
            return ()
        framed = self._engine.encode_batch(["a"])[0].ids
        bare = self.encode("a").tolist()
        return tuple(framed[: framed.index(bare[0])]) if bare and bare[0] in framed else ()

    @functools.cached_property
    def chat(self) -> tuple[str | None, dict[str, str]]:
        """The chat template, and the special tokens that it may name."""
        settings = json.loads(self.settings)
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
        return template, {key: text for key in settings if key.endswith("_token") and (text := _content(settings[key]))}

    def with_chat_template(self, template: str) -> "Tokenizer":
        return dataclasses.replace(self, settings=json.dumps({**json.loads(self.settings), "chat_template": template}))

    def files(self) -> dict[str, Any]:
        """The files that transformers reads it from."""
        ends = {"eos_token": USUAL_EOTS[0]} if self.definition is None else {}
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **json.loads(self.settings), **ends}
        return {"tokenizer.json": self.definition or _bytes_definition(), "tokenizer_config.json": settings}

    def gives_ids_of(self, other: "Tokenizer") -> bool:
        """Its end-of-text may differ, as a chat model's does from its base's."""
        return other.digest in (self.digest, dataclasses.replace(self, eot=other.eot).digest)

    def encode(self, text: str) -> np.ndarray:
        """The ids of `text`, with no special tokens added."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self.definition is None:
            return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]
        encode = getattr(self._engine, "encode_batch_fast", self._engine.encode_batch)  # without offsets
        encodings = encode(list(texts), add_special_tokens=False)
        return [np.asarray(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, ids: Any) -> str:
        """The text of `ids`, without end-of-text."""
        kept = [token for token in np.asarray(ids).tolist() if token != self.eot]
        return bytes(kept).decode(errors="replace") if self.definition is None else self._engine.decode(kept)

    @property
    def _engine(self) -> Any:
        return _compile(self.name, self.definition)


@functools.lru_cache(maxsize=4)
def _compile(name: str, definition: str) -> Any:
    try:
        # A tokenizer.json may ask for truncation or padding, which would silently cut or fill documents.
        plain = {**json.loads(definition), "truncation": None, "padding": None}
        engine: Any = tokenizers.Tokenizer.from_str(json.dumps(plain))
        return engine.compile() if hasattr(engine, "compile") else engine  # tokenizers 1.0 added that step
    except Exception as error:  # tokenizers 0.x raises a bare Exception
        raise ZooError(f"{name} is not a Hugging Face tokenizer.json: {error}") from None


def _locate(name: str) -> Path:
    """The tokenizer.json of a path or a Hub repository."""
    path = Path(name).expanduser()
    if name in ALIASES and not (path / "tokenizer.json").exists():
        path = download(ALIASES[name], TOKENIZER_FILES)
    elif not (path.exists() or name.startswith((".", "/", "~")) or name.endswith(".json")):
        path = download(name.removeprefix("hf:"), TOKENIZER_FILES)
    if not (file := path if path.is_file() else path / "tokenizer.json").is_file():
        raise ZooError(f"There is no tokenizer.json at {name}. A tokenizer is 'bytes', a Hub name or a path.")
    return file


def _read_settings(folder: Path) -> dict[str, Any]:
    _, *files, template = (folder / name for name in TOKENIZER_FILES)
    settings: dict[str, Any] = {}
    for file in filter(Path.exists, files):
        settings = {**json.loads(read_text(file, "tokenizer")), **settings}
    return {**settings, "chat_template": read_text(template, "chat template")} if template.exists() else settings


def _content(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _bytes_definition() -> dict[str, Any]:
    """Byte-level BPE without merges. It spells a printable byte as itself, and numbers the others from U+0100."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte if byte in printable else 256 + others.index(byte)): byte for byte in range(BYTE_EOT)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": BYTE_EOT, "content": USUAL_EOTS[0], "special": True, **flags}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {**vocab, USUAL_EOTS[0]: BYTE_EOT}, "merges": []},
    }
