"""Small networks for rows of tokens. Each labels a whole row, or else each token of it.

No token sees a later one. So the padding at a row's end changes nothing, and one network serves
to classify a text and to predict its next token.
"""

from abc import abstractmethod
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.data.dataset import DataSource
from fedpriv.data.text.source import TextColumn
from fedpriv.errors import InputError
from fedpriv.models.architectures import Model

_Width = Annotated[int, Field(ge=1, le=2**12)]
_Layers = Annotated[int, Field(ge=1, le=100)]
_FIRST_SPREAD = 0.1


class TokenNetwork(nn.Module):
    """`body` maps [rows, tokens] to [rows, tokens, width]."""

    def __init__(self, body: nn.Module, width: int, classes: int, *, each_token: bool) -> None:
        super().__init__()
        self.body, self.output, self.each_token = body, nn.Linear(width, classes), each_token

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        states = self.body(input_ids)
        if self.each_token:
            return self.output(states)
        # Without a mask, 0 is the padding.
        mask = input_ids != 0 if attention_mask is None else attention_mask
        weights = mask.unsqueeze(-1).to(states.dtype)
        return self.output((states * weights).sum(1) / weights.sum(1).clamp(min=1))


class Recurrent(nn.Module):
    def __init__(self, vocabulary: int, embedding: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, embedding)
        self.lstm = nn.LSTM(embedding, width, layers, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lstm(self.embedding(ids))[0]


class AttentionBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.mixing = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, states: Tensor) -> Tensor:
        parts = self.attention(self.norm1(states)).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4).unbind()
        found = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        states = states + self.mixing(found.transpose(1, 2).flatten(2))
        return states + self.down(functional.gelu(self.up(self.norm2(states))))


class Attending(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=_FIRST_SPREAD)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(AttentionBlock(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.norm(self.blocks(self.embedding(ids) + self.positions[: ids.shape[1]]))


class TokenModel(Model):
    width: _Width = 32
    """The numbers in each token's state."""
    layers: _Layers = 1
    """How many layers."""
    vocabulary: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """How many different tokens there are. For texts the run sets it, as their tokenizer says."""
    each_token: bool = False
    """Whether there is an output for each token, and not for the mean of their states. The run sets
    it, as the labels say."""

    @abstractmethod
    def body(self, vocabulary: int, length: int) -> nn.Module: ...

    def suited_to(self, source: DataSource) -> Self:
        found: dict[str, object] = {"each_token": source.wide_labels == "tokens"}
        if isinstance(source, TextColumn):
            found["vocabulary"] = source.text_encoding.tokenizer.size
        return self.model_copy(update=found)

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        vocabulary = self.vocabulary or (self.each_token and classes)
        if len(input_shape) != 1 or not vocabulary:
            raise InputError(
                'This model.name takes rows of tokens. Give it texts, with data.name = "text", or '
                "give it arrays of ids, and set model.vocabulary to how many there can be."
            )
        body = self.body(vocabulary, input_shape[0])
        return TokenNetwork(body, self.width, classes, each_token=self.each_token)


class Lstm(TokenModel):
    """For texts: an embedding, an LSTM and a linear head."""

    embedding: _Width = 8
    """The numbers in each token's embedding."""

    def body(self, vocabulary: int, length: int) -> nn.Module:
        return Recurrent(vocabulary, self.embedding, self.width, self.layers)


class Transformer(TokenModel):
    """For texts: embeddings of tokens and places, causal pre-norm layers and a linear head."""

    heads: _Layers = 4
    """The heads of attention in each layer. They must divide `width`."""

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise InputError(
                f"model.heads = {self.heads} does not divide model.width = {self.width}. "
                "Change one of them."
            )
        return self

    def body(self, vocabulary: int, length: int) -> nn.Module:
        return Attending(vocabulary, length, self.width, self.heads, self.layers)
