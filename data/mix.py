"""The sources of a run's text, opened with one tokenizer."""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path

from zoo.data import cache
from zoo.data.building import Job
from zoo.data.corpus import Corpus
from zoo.data.documents import Reader, Tally
from zoo.data.examples import Examples, splits_of
from zoo.data.finding import Files, Sources, find_files, is_same_data, weighted
from zoo.data.formats.base import Reading
from zoo.data.formats.tokens import MOST_COPIED, on_disk, open_tokens
from zoo.data.held_out import Held
from zoo.data.prepared import Prepared
from zoo.data.preparing import fitted
from zoo.data.remote.calls import concurrently
from zoo.data.remote.paths import File
from zoo.data.tokenizer import Tokenizer
from zoo.errors import AllHeldOutError, ZooError, some
from zoo.files import PathLike

Opened = Corpus | Examples

TAKE_OUT = "Take it out of --data or of --val-data."


@dataclasses.dataclass(frozen=True)
class Mix:
    """Opened sources with their weights. `tokenizer` is None for token files whose tokenizer was not named.

    If other data is its `validation`, all of the mix trains.
    """

    sources: Sequence[Opened]
    weights: Sequence[float]
    tokenizer: Tokenizer | None
    validation: "Mix | None" = None

    @classmethod
    def open(
        cls,
        sources: Sources,
        tokenizer: Tokenizer | None,
        reading: Reading,
        default: PathLike = "bytes",
        validation: Sources = (),
    ) -> "Mix":
        """Without a `tokenizer` it takes that of any prepared data, or else the `default` if there is text.

        With other data for `validation`, neither that nor the sources' own validation splits are part of the mix.
        It raises `AllHeldOutError` if that is the very same data.
        """
        if not validation:
            return cls._whole(sources, tokenizer, reading, default)._with_own_splits()
        try:
            mix = cls._whole(sources, tokenizer, reading, default, _paths_of(validation, reading))
        except AllHeldOutError as error:
            if is_same_data(sources, validation, reading):
                raise
            raise ZooError(f"{error} {TAKE_OUT}") from None
        other = cls._whole(validation, mix.tokenizer, reading, "bytes")
        if other.tokenizer and mix.tokenizer is None:
            raise ZooError(f"--data holds tokens and {other.name} holds text. Name the tokenizer in --tokenizer.")
        return mix._apart_from(other)

    @classmethod
    def _whole(
        cls,
        sources: Sources,
        tokenizer: Tokenizer | None,
        reading: Reading,
        default: PathLike,
        apart: Sequence[File] = (),
    ) -> "Mix":
        """Its records are not split yet."""
        found = [find_files(paths, reading, apart) for paths, _ in weighted(sources)]
        found = [files.without_validation() for files in found] if apart else found
        ready = {files: Prepared.open(files.paths[0].parent) for files in found if files.kind == "prepared"}
        for files, prepared in ready.items():
            tokenizer = _agreed(files.name, prepared, tokenizer or prepared.tokenizer)
            _check_apart(files.name, prepared, apart)
        for files in found:
            _check_pairs(files, ready.get(files), reading)
        forms = {files: Reader(reading).example_form(files.paths) for files in found if files.kind == "documents"}
        if tokenizer is None and forms and any(files.kind == "tokens" for files in found):
            raise ZooError("The data mixes text and token files. Name the tokens' tokenizer in --tokenizer.")
        for form in forms.values():
            tokenizer = fitted(tokenizer or Tokenizer.load(default), form)
        opened: list[Opened] = []
        for files in found:
            if files.kind == "tokens" or tokenizer is None:
                opened.append(_of_tokens(files, tokenizer))
            elif files in ready:
                opened.append(_of_prepared(files, ready[files], tokenizer))
            else:
                job = Job(files, tokenizer, reading, examples=forms[files] is not None)
                opened.append(_of_prepared(files, cache.cached(job), tokenizer))
        return cls(opened, [weight for _, weight in weighted(sources)], tokenizer)

    def _with_own_splits(self) -> "Mix":
        """What validates in one source is trained on in none."""
        held = [source.records.held_out() if source.records else None for source in self.sources]
        everywhere = Held.union(filter(None, held))
        sources = [
            source.with_splits(source.records.splits(own, everywhere)) if source.records else source
            for source, own in zip(self.sources, held, strict=True)
        ]
        return dataclasses.replace(self, sources=sources)

    def _apart_from(self, validation: "Mix") -> "Mix":
        held = Held.union(source.records.everything() for source in validation.sources if source.records)
        sources = []
        for source in self.sources:
            splits = source.records.splits(None, held) if source.records else source.splits.without_validation()
            if not len(splits.train):
                raise ZooError(f"All of {source.name} is validation data too. {TAKE_OUT}")
            sources.append(source.with_splits(splits))
        return dataclasses.replace(self, sources=sources, validation=validation)

    @property
    def name(self) -> str:
        return " + ".join(source.name for source in self.sources)

    def apart(self) -> "dict[str, Mix]":
        """Each source alone, by a name of its own."""
        names = [Path(source.name).name or source.name for source in self.sources]
        names = names if len(set(names)) == len(names) else [f"{n}-{name}" for n, name in enumerate(names, 1)]
        alone = (dataclasses.replace(self, sources=[source], weights=[1]) for source in self.sources)
        return dict(zip(names, alone, strict=True))

    def describe(self, seq_len: int) -> list[str]:
        mixed = len(self.weights) > 1
        shares = [f"{weight / sum(self.weights):.1%} from " if mixed else "" for weight in self.weights]
        tokenizer = f"; tokenizer: {self.tokenizer.name}" if self.tokenizer else ""
        return [
            share + source.describe(seq_len) + tokenizer for share, source in zip(shares, self.sources, strict=True)
        ]

    def longest(self) -> int:
        """The row that the longest example needs, or 0 if there is none."""
        return max(source.longest() for source in self._with_validation())

    def cuts(self, seq_len: int) -> list[str]:
        """A warning for each source that loses something in rows of that length."""
        return [
            f"{source.name} has {len(source):,} records, with {cuts}. The longest has {source.longest():,}; "
            "to learn them whole, raise the length, within the model's context."
            for source in self._with_validation()
            if (cuts := source.cuts(seq_len))
        ]

    def _with_validation(self) -> list[Opened]:
        return [*self.sources, *(self.validation.sources if self.validation else ())]

    def describe_split(self, split: str, seq_len: int) -> list[str]:
        return [
            (f"{source.name}: " if len(self.sources) > 1 else "") + source.describe_split(split, seq_len)
            for source in self.sources
        ]


def _paths_of(sources: Sources, reading: Reading) -> list[File]:
    return [path for each, _ in weighted(sources) for path in find_files(each, reading).paths]


def _agreed(name: str, prepared: Prepared, tokenizer: Tokenizer) -> Tokenizer:
    """The model's `tokenizer`, which takes the folder's chat template if it has none."""
    if not tokenizer.gives_ids_of(prepared.tokenizer):
        raise ZooError(
            f"{name} was prepared with the tokenizer {prepared.tokenizer.name}, and the model's is "
            f"{tokenizer.name}. Prepare it again with that one."
        )
    if prepared.holds_examples and tokenizer.eot != prepared.tokenizer.eot:
        raise ZooError(f"The answers in {name} end in another token than {tokenizer.name}'s. Prepare it with that one.")
    template = prepared.tokenizer.chat_template()
    if not prepared.manifest.get("conversations") or template in (None, tokenizer.chat_template()):
        return tokenizer
    if tokenizer.chat_template():
        raise ZooError(
            f"{name} was prepared with another chat template than the model's. Prepare it again with the model's "
            "--tokenizer, or give both commands the same --chat-template."
        )
    return tokenizer.with_chat_template(template or "")


def _check_pairs(files: Files, prepared: Prepared | None, reading: Reading) -> None:
    has_pairs = bool(prepared and prepared.holds_pairs)
    if has_pairs and not reading.pairs:
        raise ZooError(f"{files.name} holds pairs. Train on them with --objective dpo, or give other commands --pairs.")
    if reading.pairs and files.kind != "documents" and not has_pairs:
        raise ZooError(f"{files.name} holds tokens, but no pairs. Give the records, or prepare them with --pairs.")


def _check_apart(name: str, prepared: Prepared, apart: Sequence[File]) -> None:
    """A folder without the hashes of its records cannot leave any out."""
    if prepared.records or not apart:
        return
    trained_on = set(prepared.manifest.get("training_hashes", ()))
    for path in apart if trained_on else ():
        if cache.content_hash(path) in trained_on:
            raise ZooError(f"{name} holds {path} as training data. Prepare it again, with that as --val-data.")
    warnings.warn(
        f"An earlier release prepared {name}, so any records that it shares with --val-data are trained on. "
        "Prepare it again to have them left out.",
        stacklevel=2,
    )


def _notes(files: Files) -> list[str]:
    return [*files.notes, *([f"passed over: {some(files.passed_over)}"] if files.passed_over else [])]


def _of_tokens(files: Files, tokenizer: Tokenizer | None) -> Corpus:
    parts = concurrently(open_tokens, files.paths)
    if sum(map(len, parts)) <= MOST_COPIED:
        parts = on_disk(parts)
    if not any(map(len, parts)):
        raise ZooError(f"{files.name} is empty.")
    held_out = sum(map(len, parts[len(files.training) :]))
    if files.held_out and not held_out:
        raise ZooError(f"The validation file {files.paths[-1]} is empty.")
    corpus = Corpus(files.name, parts, tokenizer, held_out=held_out, notes=_notes(files), files=files.names())
    return corpus.with_splits(corpus.splits.without_copies(files.paths, [len(part) for part in parts]))


def _of_prepared(files: Files, prepared: Prepared, tokenizer: Tokenizer) -> Corpus | Examples:
    about = prepared.manifest
    notes = [*prepared.notes, *_notes(files)]
    names = about.get("files") if files.kind == "prepared" else files.names()
    if prepared.holds_examples:
        return Examples(files.name, prepared, splits_of(prepared), notes, names)
    return Corpus(
        files.name,
        [prepared.arrays["tokens"]],
        tokenizer,
        held_out=about["validation_tokens"],
        records=prepared.records,
        digest=about["digest"],
        notes=notes if prepared.tally == Tally(1) else [str(prepared.tally), *notes],
        files=names,
    )
