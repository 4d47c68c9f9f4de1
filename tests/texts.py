"""Made-up texts, and tiny Hugging Face parts that need no download."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedpriv.experiment.schema import load_experiment

WORDS = {
    "glad": ["fine", "good", "well", "sunny"],
    "sad": ["bad", "grim", "dark", "rainy"],
}
NO_NOISE = {"mode": "none"}
QUICK = {"evaluation": {"every": 0, "per_client": False}, "engine": {"backend": "local"}}


def notes(count=60, seed=0):
    """Each note's words show its mood. Three sites have five authors each."""
    generator, moods = np.random.default_rng(seed), np.resize(list(WORDS), count)
    texts = [" ".join(generator.choice(WORDS[mood], generator.integers(2, 7))) for mood in moods]
    places = np.arange(count)
    return pd.DataFrame(
        {"note": texts, "mood": moods, "site": places % 3, "author": places % 15},
    )


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def loaded(data, **privacy):
    experiment = {"rounds": 1, "data": data, "privacy": privacy or NO_NOISE}
    return load_experiment(experiment).population.loaded


def texts_in(tokens):
    """Takes rows of the tokens of bytes."""
    return [bytes((row[row > 0] - 1).tolist()).decode() for row in tokens]


def save_tokenizer(folder="tokenizer"):
    """Saves one of whole words, which marks a text for a classifier as BERT's does."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", *WORDS["glad"], *WORDS["sad"]]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    marks = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad")}
    saved = PreTrainedTokenizerFast(tokenizer_object=backend, **marks)
    saved.save_pretrained(folder)
    return saved
