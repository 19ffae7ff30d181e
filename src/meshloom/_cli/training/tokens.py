"""Text to token ids and back."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np


class ByteTokenizer:
    vocabulary = 256
    unit = "bytes"
    sample_tokens = 200
    end_token = None

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


class ModelTokenizer:
    """The `tokenizer.json` of a published model."""

    unit = "tokens"
    sample_tokens = 32

    def __init__(self, source: str, vocabulary: int) -> None:
        try:
            from tokenizers import CompiledTokenizer, Tokenizer
        except ImportError:
            raise ImportError("--from needs the model's tokenizer: pip install 'tokenizers>=1'") from None
        self.vocabulary = vocabulary
        self._source = source
        try:
            file = _tokenizer_file(source)
            loaded = Tokenizer.from_file(str(file)) if file else Tokenizer.from_pretrained(source)
        except (ValueError, OSError) as error:
            raise ValueError(f"cannot read the tokenizer.json of {source}: {error}") from error
        # A stored limit on length would silently drop most of each piece of text.
        loaded.truncation = loaded.padding = None
        self._tokenizer: CompiledTokenizer = loaded.compile()
        end = self._tokenizer.encode("<|endoftext|>", add_special_tokens=False).ids
        self.end_token = end[0] if len(end) == 1 else None

    def encode(self, text: str) -> np.ndarray:
        ids = np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int64)
        if ids.max(initial=0) >= self.vocabulary:
            raise ValueError(
                f"the tokenizer of {self._source} gave the id {ids.max()}, but the model has only "
                f"{self.vocabulary} tokens; use the tokenizer that it was trained with"
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids))


Tokenizer = ByteTokenizer | ModelTokenizer


def tokenizer_for(source: str | None, vocabulary: int) -> Tokenizer:
    """A model that was trained here on bytes is exported with no tokenizer, and goes on with bytes."""
    file = _tokenizer_file(source) if source else None
    if source is None or (vocabulary == ByteTokenizer.vocabulary and file and not file.exists()):
        return ByteTokenizer()
    return ModelTokenizer(source, vocabulary)


def _tokenizer_file(source: str) -> Path | None:
    return Path(source, "tokenizer.json") if Path(source).is_dir() else None
