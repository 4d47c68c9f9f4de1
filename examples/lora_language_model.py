"""Fine-tunes distilgpt2 with LoRA, under DP for each text, and loads the adapter with PEFT alone.

It needs the extra `transformers`, and downloads 350 MB. Python's own help pages stand in for
private texts. The run goes into the folder `lora-run`.
"""

import random
import re
from pydoc_data.topics import topics

import pandas as pd
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedpriv

BASE = "distilbert/distilgpt2"
LENGTH = 24


def make_model():
    config = LoraConfig(
        task_type="CAUSAL_LM", r=2, lora_alpha=16, target_modules=["c_fc"], fan_in_fan_out=True
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), config)


@torch.no_grad()
def perplexity(model, texts):
    """Uses nothing of fedpriv."""
    tokenizer, total, count = AutoTokenizer.from_pretrained(BASE), 0.0, 0
    for text in texts:
        ids = tokenizer(tokenizer.bos_token + text, return_tensors="pt").input_ids[:, : LENGTH + 1]
        total += model(ids, labels=ids).loss * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    return torch.exp(total / count).item()


if __name__ == "__main__":
    paragraphs = {own.strip() for page in topics.values() for own in re.split(r"\n\s*\n", page)}
    texts = sorted(text for text in paragraphs if len(text) > 100)
    random.Random(0).shuffle(texts)
    held_out, training = texts[:60], texts[60:]

    run = fedpriv.run(
        {
            "rounds": 12,
            "data": {
                "frame": pd.DataFrame({"text": training}),
                "text_column": "text",
                "tokenizer": BASE,
                "length": LENGTH,
                "clients": 2,
                "test_share": 0.02,
            },
            "model": make_model,
            "training": {"learning_rate": 1.0, "batch_size": 20, "steps": 1},
            "privacy": {
                "mode": "central",
                "unit": "record",
                "epsilon": 4.0,
                "delta": 1e-5,
                "clip_norm": 1.0,
                "scores_share": 0.0,
            },
            "strategy": {"server_optimizer": "adam", "server_learning_rate": 0.004},
            "evaluation": {"every": 0, "per_client": False},
            "engine": {"backend": "local"},
        },
        out="lora-run",
    )
    print(run)

    base = AutoModelForCausalLM.from_pretrained(BASE)
    before = perplexity(base, held_out)
    after = perplexity(PeftModel.from_pretrained(base, "lora-run"), held_out)
    print(f"Perplexity on {len(held_out)} held-out texts: {before:.1f} before, {after:.1f} after")
