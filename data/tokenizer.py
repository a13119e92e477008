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

from zoo.errors import ZooError
from zoo.files import PathLike

ALIASES = {"gpt2": "openai-community/gpt2"}
BYTE_EOT = 0xFF  # never occurs in UTF-8
USUAL_EOTS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Text to token ids and back. `definition` is the content of a tokenizer.json; without one, tokens are bytes."""

    name: str = dataclasses.field(default="bytes", compare=False)
    eot: int = BYTE_EOT
    definition: str | None = dataclasses.field(default=None, repr=False)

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
        file, settings = _locate(name)
        try:
            definition = file.read_text(encoding="utf-8-sig")
            config = json.loads(settings.read_text(encoding="utf-8-sig")) if settings and settings.exists() else {}
        except (OSError, ValueError) as error:
            raise ZooError(f"Cannot read the tokenizer {name}: {error}") from None
        engine = _compile(name, definition)
        named = [config.get(key) for key in ("eos_token", "sep_token") if isinstance(config, dict)]
        for token in [*named, *USUAL_EOTS]:
            content = token.get("content") if isinstance(token, dict) else token
            if isinstance(content, str) and engine.token_to_id(content) is not None:
                return cls(name, engine.token_to_id(content), definition)
        raise ZooError(f"The tokenizer {name} has no end-of-text token. Set eos_token in its tokenizer_config.json.")

    @functools.cached_property
    def vocab_size(self) -> int:
        return 256 if self.definition is None else max(self._engine.get_vocab().values()) + 1

    @functools.cached_property
    def digest(self) -> str:
        """Equal for tokenizers that give equal ids, wherever they came from."""
        content = [self.eot, self.definition and json.loads(self.definition)]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def encode(self, text: str) -> np.ndarray:
        """The ids of `text`, with no special tokens added."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self.definition is None:
            return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]
        encodings = self._engine.encode_batch(list(texts), add_special_tokens=False)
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


def _locate(name: str) -> tuple[Path, Path | None]:
    """The tokenizer.json and tokenizer_config.json of a path or a Hub repository."""
    path = Path(name).expanduser()
    file = path if path.is_file() else path / "tokenizer.json"
    if file.is_file():
        return file, file.with_name("tokenizer_config.json")
    if name not in ALIASES and (path.exists() or name.startswith((".", "/", "~")) or name.endswith(".json")):
        raise ZooError(f"There is no tokenizer.json at {name}.")

    import huggingface_hub as hub

    repository = ALIASES.get(name, name.removeprefix("hf:"))
    try:
        file = Path(hub.hf_hub_download(repository, "tokenizer.json"))
        try:
            return file, Path(hub.hf_hub_download(repository, "tokenizer_config.json"))
        except hub.errors.EntryNotFoundError:
            return file, None
    except Exception as error:  # the Hub's errors and its HTTP client's share no base class
        raise ZooError(
            f"Could not get the tokenizer {name!r} from the Hugging Face Hub: {str(error).strip().splitlines()[0]}\n"
            "Check the name and the network, or give 'bytes' or the path of a tokenizer.json."
        ) from None
