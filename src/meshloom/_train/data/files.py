"""What the user gave to learn from, sorted into files of examples, plain text and data sets in memory."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from meshloom._base.text import some_text
from meshloom._checkpoint.run.runs import TRAINING_SUBFOLDER
from meshloom._train.data.formats import FORMATS, TEXT_FORMATS, Records, in_memory, suffix_of
from meshloom._train.data.forms import Document
from meshloom._train.data.text import NotText, in_pieces, read_lines, read_pieces

_ABOUT = re.compile(r"readme|licen[cs]e|notice|citation|dataset_infos?|dataset_dict|state", re.IGNORECASE)
_OTHER_SPLITS = {"test", "validation", "valid", "val", "dev", "eval"}


@dataclass
class Data:
    encoding: str | None = None
    examples: list[Path] = field(default_factory=list)
    texts: list[Path] = field(default_factory=list)
    """Plain text. With nothing at all, that is Python's own help."""
    given: Any = None
    """A data set in memory."""
    notes: list[str] = field(default_factory=list)
    clean: Callable[[Iterator[str]], Iterator[str]] = iter
    """Of a text's pieces. Only a run of an earlier release changes them."""

    @property
    def has_examples(self) -> bool:
        return bool(self.examples) or self.given is not None

    @property
    def name(self) -> str:
        files = [*self.texts, *self.examples]
        return str(files[0]) if len(files) == 1 else "the data"

    def pieces(self) -> Iterator[str]:
        """Of all the plain text."""
        return chain.from_iterable(pieces for _, pieces in self._documents())

    def records(self) -> Iterator[tuple[str, Any]]:
        """Each with its place. Plain text comes first, so that what is held out at the end is of the examples."""
        for name, pieces in self._documents():
            for number, (piece, following) in enumerate(pairwise(chain(pieces, [None]))):
                yield name, Document(piece or "", opens=not number, closes=following is None)
        for file in self.examples:
            yield from _placed(FORMATS[suffix_of(file)](file, self.encoding), str(file))
        if self.given is not None:
            yield from _placed(in_memory(self.given), "the data set")

    def _documents(self) -> Iterator[tuple[str, Iterator[str]]]:
        if not (self.texts or self.has_examples):
            from pydoc_data.topics import topics

            yield "Python's help", self.clean(in_pieces(topics[name] for name in sorted(topics)))
        for file in self.texts:
            pieces = self.clean(read_pieces(file, self.encoding))
            if (first := next(pieces, None)) is None:
                raise ValueError(f"{file} is empty")
            yield str(file), chain([first], pieces)


def _placed(records: Records, name: str) -> Records:
    place = None
    for place, record in records:
        yield f"{place} of {name}", record
    if place is None:
        raise ValueError(f"{name} is empty")


def as_paths(given: Any) -> list[Path] | None:
    """None for a data set in memory."""
    names = [given] if isinstance(given, str | os.PathLike) else given
    if isinstance(names, list | tuple) and all(isinstance(name, str | os.PathLike) for name in names):
        return [Path(name).expanduser() for name in names]
    return None


def find_data(given: Any, encoding: str | None, columns: Collection[str], ignore: Path | None = None) -> Data:
    """`columns` are those that make a record an example."""
    if (paths := as_paths(given)) is None:
        given = given["train"] if isinstance(given, Mapping) and "train" in given else given
        if isinstance(given, Mapping) or not (isinstance(given, Iterable) or hasattr(given, "to_batches")):
            raise TypeError(f"data is files, a list of dicts or a data set, not a {type(given).__name__}")
        return Data(given=given)
    data = Data(encoding)
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist; name a file of text or examples, or a folder of them")
        if path.is_dir():
            _add_folder(data, path, columns, ignore)
        else:
            (data.examples if suffix_of(path) in FORMATS else data.texts).append(path)
    if data.examples and data.texts:
        data.notes.append(f"Taken as plain text, beside the examples: {_some(data.texts)}")
    return data


def _add_folder(data: Data, folder: Path, columns: Collection[str], ignore: Path | None) -> None:
    """A folder may be a downloaded data set, or a tree of text that happens to hold some JSON."""
    files = folder_files(folder, ignore)
    tables = [file for file in files if suffix_of(file) in FORMATS]
    examples = [file for file in tables if holds_examples(file, data.encoding, columns)]
    texts = [file for file in files if file not in tables and not _ABOUT.fullmatch(file.stem)]
    if not examples and not texts:
        examples = [file for file in tables if not _ABOUT.fullmatch(file.stem)]  # Reading them says what is wrong.
    if examples:
        words = {x: set(re.findall("[a-z]+", x.relative_to(folder).as_posix().lower())) for x in [*examples, *texts]}
        if any("train" in words[file] for file in examples):
            others = {file for file in words if words[file] & _OTHER_SPLITS and "train" not in words[file]}
            examples, texts = ([file for file in kind if file not in others] for kind in (examples, texts))
        if unused := sorted(set(files) - {*examples, *texts}):
            data.notes.append(f"Left out, as not examples to train on: {_some(unused)}")
    else:
        texts = files
        if raw := [file for file in tables if suffix_of(file) in TEXT_FORMATS]:
            data.notes.append(f"Read as plain text, as they hold no examples: {_some(raw)}")
    texts = with_text(texts, data)
    if not (examples or texts):
        raise ValueError(f"{folder} holds no text")
    data.examples += examples
    data.texts += texts


def holds_examples(file: Path, encoding: str | None, columns: Collection[str]) -> bool:
    """By its first record. Only a `.json` or a table that cannot be read is taken for something else."""
    try:
        _, first = next(FORMATS[suffix_of(file)](file, encoding), (None, None))
    except ValueError:
        return suffix_of(file) not in (".json", ".csv", ".tsv")
    return isinstance(first, Mapping) and not first.keys().isdisjoint(columns)


def with_text(files: Iterable[Path], data: Data) -> list[Path]:
    """Without the empty ones, and with a note of those that are not text."""
    kept, skipped = [], []
    for file in files:
        try:
            if not file.is_file():
                raise NotText
            if any(line.strip() for line in read_lines(file, data.encoding, 4096)):
                kept.append(file)
        except NotText:
            skipped.append(file)
    if skipped:
        data.notes.append(f"Skipped as not text: {_some(skipped)}")
    return kept


def folder_files(folder: Path, ignore: Path | None) -> list[Path]:
    """In order of name, without what is hidden, the folder `ignore`, or that of any run."""

    def fail(error: OSError) -> None:
        raise error

    def is_wanted(inner: Path) -> bool:
        is_run = (inner / "metrics.jsonl").exists() and (inner / TRAINING_SUBFOLDER).exists()
        return not (inner.name.startswith(".") or inner.resolve() == ignored or is_run)

    ignored = ignore and ignore.resolve()
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if is_wanted(Path(parent, name))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", file.as_posix()))


def _some(files: Sequence[Path]) -> str:
    return some_text(list(map(str, files)), 3)
