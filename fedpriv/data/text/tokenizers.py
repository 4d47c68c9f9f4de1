"""Public tokenizers: bytes, declared characters, or a pretrained one. None is fitted on a text."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from fedpriv.arrays import Indices
from fedpriv.errors import InputError
from fedpriv.settings.base import Count, Settings, show

BYTES = "bytes"
# Among declared characters, the token of any other.
UNKNOWN = 1

_Token = Annotated[int, Field(ge=0)]
_EXTRA = 'Install the project with its extra, as in pip install "PATH[transformers]".'

_log = logging.getLogger("fedpriv")


class Tokenizer(Settings):
    """By default token b + 1 is the byte b of UTF-8, and 0 starts, ends and pads a text."""

    size: Count = 257
    start: _Token = 0
    end: _Token = 0
    padding: _Token = 0
    # Token 2 is the first of them.
    characters: str | None = None
    # The whole of a pretrained one, as tokenizer.json, so that a stored run downloads nothing.
    pretrained: str | None = Field(default=None, repr=False)

    @classmethod
    def of_characters(cls, characters: str) -> Self:
        return cls(size=len(characters) + 2, characters=characters)

    def tokens(self, texts: Sequence[str]) -> list[Indices]:
        """Returns each text's own tokens, without any mark."""
        if self.pretrained:
            found = _backend(self.pretrained, None).encode_batch(texts, add_special_tokens=False)
            return [np.array(one.ids, dtype=np.int64) for one in found]
        if self.characters is None:
            coded = (text.encode(errors="replace") for text in texts)
            return [np.frombuffer(one, np.uint8).astype(np.int64) + 1 for one in coded]
        known = {character: token for token, character in enumerate(self.characters, start=2)}
        return [np.array([known.get(c, UNKNOWN) for c in text], dtype=np.int64) for text in texts]

    def for_a_classifier(self, texts: Sequence[str], length: int) -> tuple[list[Indices], int]:
        """Returns at most `length` tokens of each text, and how many texts had more.

        A pretrained tokenizer adds the marks that its model expects, such as [CLS] and [SEP].
        """
        if not self.pretrained:
            whole = self.tokens(texts)
            return [own[:length] for own in whole], sum(len(own) > length for own in whole)
        found = _backend(self.pretrained, length).encode_batch(texts)
        cut = sum(bool(one.overflowing) for one in found)
        return [np.array(one.ids[:length], dtype=np.int64) for one in found], cut

    def spelled(self, token: int) -> str:
        """Returns the text of one token. The end of a text is empty."""
        if token == self.end:
            return ""
        if self.pretrained:
            return str(_backend(self.pretrained, None).decode([token], skip_special_tokens=False))
        if self.characters is None:
            return bytes([token - 1]).decode(errors="replace")
        return f"\N{REPLACEMENT CHARACTER}{self.characters}"[token - 1]


@lru_cache(maxsize=2)
def pretrained_tokenizer(name: str) -> Tokenizer:
    """Takes an id on the Hugging Face hub, or a folder. It runs none of their code."""
    try:
        from transformers import AutoConfig, AutoTokenizer
    except ImportError:
        raise InputError(
            f"data.tokenizer = {show(name)} needs the package transformers. {_EXTRA}"
        ) from None
    if not os.path.isdir(name):  # noqa: PTH112 - Path's own raises on a name that is too long
        _log.warning("Fetching the tokenizer %s from the Hugging Face hub, or its cache.", name)
    try:
        loaded: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        definition, size = loaded.backend_tokenizer.to_str(), len(loaded)
    # The library has many errors of its own, and passes on those of others.
    except Exception as error:
        raise InputError(
            f"data.tokenizer = {show(name)} cannot be loaded: {error!r}. Set it to "
            f'"{BYTES}", to the id of a model on the Hugging Face hub, or to its folder.'
        ) from error
    # Many models have more outputs than there are tokens, to round their number.
    with suppress(OSError, ValueError, AttributeError):
        size = max(size, AutoConfig.from_pretrained(name, trust_remote_code=False).vocab_size)

    def first_of(*marks: str) -> int:
        found = (getattr(loaded, f"{mark}_token_id") for mark in marks)
        if (token := next((token for token in found if token is not None), None)) is None:
            raise InputError(
                f"data.tokenizer = {show(name)} has no token that ends a text. Save it with an "
                "eos_token, or choose another."
            )
        return int(token)

    return Tokenizer(
        size=size,
        end=first_of("eos", "sep"),
        start=first_of("bos", "cls", "eos", "sep"),
        padding=first_of("pad", "eos", "sep"),
        pretrained=definition,
    )


@lru_cache(maxsize=2)
def _backend(definition: str, length: int | None) -> Any:
    try:
        import tokenizers
    except ImportError:
        raise InputError(f"A pretrained tokenizer needs the package tokenizers. {_EXTRA}") from None
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    # The library raises plain Exception.
    except Exception as error:
        raise InputError(
            f"The run's tokenizer cannot be read: {error}. Upgrade the package tokenizers, or "
            "restore preprocessing.json as the run wrote it."
        ) from error
    # Padding to the longest text would let one text change the others' rows.
    backend.no_padding()
    backend.no_truncation()
    if length:
        backend.enable_truncation(length)
    # A text that spells out a mark, such as [SEP], stays text.
    backend.encode_special_tokens = True
    return backend
