"""What a language model makes of new texts: how likely each is, and how it would go on."""

from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.data.row_format import IGNORED
from fedpriv.data.text.encoding import TextRows
from fedpriv.data.text.tokenizers import Tokenizer
from fedpriv.models.calling import by_token, logits_in, token_blocks
from fedpriv.tasks.loss import Loss


@torch.no_grad()
def next_token_columns(
    model: nn.Module, windows: TextRows, tokenizer: Tokenizer
) -> list[tuple[str, Any]]:
    """Returns each text's likeliest next token, and its perplexity. An empty text has none."""
    assert windows.labels is not None
    labels, counts = torch.from_numpy(windows.labels), (windows.labels != IGNORED).sum(axis=1)
    losses, following = np.zeros(len(labels)), np.zeros(len(labels), dtype=np.int64)
    for block in token_blocks(np.arange(len(labels)), labels.shape[1], tokenizer.size):
        output = model(torch.from_numpy(windows.inputs[block]))
        logits = by_token(logits_in(output), *labels[block].shape)
        losses[block] = Loss().each(logits, labels[block]).sum(1).numpy()
        last = logits[np.arange(len(block)), np.maximum(counts[block] - 1, 0)]
        following[block] = last[:, : tokenizer.size].argmax(1).numpy()
    ends = np.cumsum(np.bincount(windows.texts)) - 1
    with np.errstate(all="ignore"):
        perplexity = np.exp(np.bincount(windows.texts, losses) / np.bincount(windows.texts, counts))
    spelled = list(map(tokenizer.spelled, following[ends].tolist()))
    return [("prediction", spelled), ("perplexity", perplexity)]
