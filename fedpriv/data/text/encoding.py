"""How texts become rows of a public length. It is saved with the model."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedpriv.arrays import Indices
from fedpriv.data.files import require_numbers
from fedpriv.data.row_format import IGNORED, named_inputs
from fedpriv.data.tables.table import Table
from fedpriv.data.text.files import Piece, as_text
from fedpriv.data.text.tokenizers import UNKNOWN, Tokenizer
from fedpriv.settings.base import Settings

Length = Annotated[int, Field(ge=2, le=2**16)]

_SHORTEN = "Lower data.length, or use fewer texts."


class TextRows(NamedTuple):
    inputs: NDArray[Any]
    # The next token at each place. A classifier's rows have none.
    labels: Indices | None
    # Each row's text, by its place in the table.
    texts: Indices


class TextEncoding(Settings):
    column: str
    length: Length
    tokenizer: Tokenizer
    # None where the texts came in a table.
    one_text_per: Piece | None = None

    def for_a_classifier(self, table: Table | None) -> TextRows:
        """Returns a row for each text, with its first tokens. The table gets any notes."""
        texts, tokenizer = self._texts_in(table), self.tokenizer
        tokens, cut = tokenizer.for_a_classifier(texts, self.length)
        ids = self._padded(tokens, tokenizer.padding)
        self._tell(table, tokens, cut)
        # Only here may the padding be a token that texts have too.
        if tokenizer.pretrained:
            mask = self._padded([np.ones_like(own) for own in tokens], 0)
            ids = named_inputs({"input_ids": ids, "attention_mask": mask})
        return TextRows(ids, None, np.arange(len(texts)))

    def for_the_next_token(self, table: Table | None, *, windows: bool) -> TextRows:
        """Returns each text's windows, or only its first. The table gets any notes.

        The labels are its tokens and then its end, each once. An empty text has a row with none.
        """
        tokenizer, length = self.tokenizer, self.length
        tokens = tokenizer.tokens(self._texts_in(table))
        inputs, labels, texts = list[Indices](), list[Indices](), list[int]()
        for place, own in enumerate(tokens):
            marked = np.concatenate([[tokenizer.start], own, [tokenizer.end]])
            for start in range(0, len(own) + 1 if windows else 1, length):
                inputs.append(marked[:-1][start : start + length])
                labels.append(marked[1:][start : start + length] if len(own) else own)
                texts.append(place)
        self._tell(table, tokens, 0 if windows else sum(len(own) > length for own in tokens))
        return TextRows(
            self._padded(inputs, tokenizer.padding),
            self._padded(labels, IGNORED),
            np.array(texts, dtype=np.int64),
        )

    def _texts_in(self, table: Table | None) -> list[str]:
        if table is None:
            return []
        cells = table.column(self.column, "data.text_column")
        distinct = list(map(as_text, cells.distinct))
        return [distinct[code] for code in cells.codes.tolist()]

    def _padded(self, rows: Sequence[Indices], filling: int) -> Indices:
        # Each of these takes the room of two real numbers.
        require_numbers(2 * len(rows) * self.length, _SHORTEN)
        padded = np.full((len(rows), self.length), filling, dtype=np.int64)
        for row, tokens in zip(padded, rows, strict=True):
            row[: len(tokens)] = tokens
        return padded

    def _tell(self, table: Table | None, tokens: Sequence[Indices], cut: int) -> None:
        if table is None:
            return
        share = f"of the {len(tokens):,} texts in {table.origin}"
        if cut:
            table.notes.append(
                f"{cut:,} {share} are longer than data.length = {self.length} tokens, and only "
                "their beginnings are used."
            )
        if self.tokenizer.characters and (odd := sum(UNKNOWN in own for own in tokens)):
            table.notes.append(
                f"{odd:,} {share} have characters that data.characters lacks. All such count as "
                "one unknown character."
            )
