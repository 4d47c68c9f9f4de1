"""Bare Hugging Face and PEFT models, with tiny random weights and no download."""

import json
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from safetensors.torch import load_file
from texts import NO_NOISE, QUICK, loaded, notes, save_tokenizer

import fedpriv
from fedpriv import InputError
from fedpriv.releases import releasing

# The libraries take seconds to load.
pytestmark = pytest.mark.slow

COLUMN = {"path": "notes.csv", "text_column": "note", "client_column": "site", "length": 8}
RECORDS = {"mode": "local", "unit": "record", "noise_multiplier": 0.5, "clip_norm": 1.0}
FACTORIES = """
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

def lora(base=None):
    config = LoraConfig(r=2, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    model = get_peft_model(base or AutoModelForCausalLM.from_pretrained("base"), config)
    model.transformer.ln_f.requires_grad_(True)
    return model

def on_random_weights():
    from transformers import AutoConfig
    return lora(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("base")))
"""


@pytest.fixture(autouse=True)
def _files(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(releasing, "audit_on_synthetic_rows", lambda *_: [])
    notes(30).to_csv("notes.csv", index=False)
    Path("models.py").write_text(FACTORIES)


def gpt2(seed=0):
    """It has more outputs than the tokenizer has tokens, as many have."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    torch.manual_seed(seed)
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, **no_dropout))


def experiment(model, privacy=RECORDS, **data):
    return QUICK | {
        "rounds": 2,
        "data": COLUMN | {"tokenizer": "base"} | data,
        "model": {"name": model},
        "training": {"learning_rate": 0.5, "steps": 1, "batch_size": 4},
        "privacy": privacy,
    }


def test_a_classifiers_rows_are_those_of_the_tokenizers_own_call():
    tokenizer = save_tokenizer()
    texts = ["good", "fine [SEP] well", "bad grim dark rainy bad grim dark rainy"]
    notes(3).assign(note=texts).to_csv("new.csv", index=False)
    data = COLUMN | {"tokenizer": "tokenizer", "label": "mood", "test_path": "new.csv"}
    found = loaded(data)
    expected = tokenizer(
        texts, padding="max_length", max_length=8, truncation=True, split_special_tokens=True
    )
    for name in ("input_ids", "attention_mask"):
        assert found.inputs[name][found.test_rows].tolist() == expected[name]
    assert np.sum(found.inputs["input_ids"] == tokenizer.sep_token_id) == 33
    with pytest.raises(InputError, match="cannot be loaded"):
        loaded(data | {"tokenizer": "."})


def test_a_bare_model_takes_the_step_of_its_own_loss():
    model = gpt2()
    data = {"path": "notes.csv", "text_column": "note", "characters": "dgo", "length": 8}
    data |= {"clients": 1, "test_path": "notes.csv", "long_texts": "cut"}
    notes(4).assign(note=["good", "dog", "o", "dodo go"]).to_csv("notes.csv", index=False)
    content = experiment(model, NO_NOISE) | {"rounds": 1, "data": data}
    run, rows = fedpriv.run(content), loaded(data)
    inputs, labels = (torch.from_numpy(own[:4]) for own in (rows.inputs, rows.labels))
    model(inputs, labels=labels, shift_labels=labels).loss.backward()
    for trained, first in zip(run.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(trained, first - 0.5 * first.grad, rtol=1e-4, atol=1e-6)


def test_an_adapter_is_stored_and_released_without_its_base(command, monkeypatch):
    from peft import PeftModel

    gpt2().save_pretrained("base")
    save_tokenizer("base")
    Path("lora.toml").write_text(tomli_w.dumps(experiment("models.py:lora")))
    assert command("run", "lora.toml", "--out", "run").status == 0
    release = fedpriv.release("run", out="shared", model="models.py:lora")
    assert fedpriv.load("run").summary["engine"]["kernel"] == "batched"
    ids, trained = torch.tensor([[1, 4, 5, 6]]), fedpriv.load("run").model
    assert not torch.allclose(trained(ids).logits, gpt2().eval()(ids).logits, atol=1e-3)
    for folder in ("run", "shared"):
        by_peft = PeftModel.from_pretrained(gpt2(), folder).eval()
        assert torch.equal(by_peft(ids).logits, trained(ids).logits)
        stored = load_file(f"{folder}/model.safetensors")
        assert all("lora_" in name or "ln_f" in name for name in stored) and len(stored) == 6
        assert fedpriv.verify(folder).passed
    assert not Path("shared/model.onnx").exists()
    assert json.loads(Path("shared/adapter_config.json").read_text())["r"] == 2
    assert all(b"/base" not in file.read_bytes() for file in Path("shared").iterdir())
    # The release holds the tokenizer, so it needs only the base's weights.
    for file in Path("base").glob("token*"):
        file.unlink()
    assert release.predict(["good fine"]).equals(fedpriv.load("run").predict(["good fine"]))

    gpt2(seed=1).save_pretrained("base")
    with pytest.raises(InputError, match="other frozen weights"):
        fedpriv.load("run").predict(["good"])
    for folder in ("run", "shared"):
        Path(folder, "adapter_config.json").write_text("{}")
        assert not fedpriv.verify(folder).passed


@pytest.mark.long
def test_an_adapter_on_weights_that_the_seed_made_is_not_released():
    gpt2().save_pretrained("base")
    save_tokenizer("base")
    fedpriv.run(experiment("models.py:on_random_weights"), out="run")
    with pytest.raises(InputError, match="frozen base has random weights"):
        fedpriv.release("run", out="shared")


@pytest.mark.long
def test_a_classifier_with_an_adapter_keeps_its_new_head():
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    def bert():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
        config = BertConfig(vocab_size=12, num_hidden_layers=1, pad_token_id=3, **sizes)
        return BertForSequenceClassification(config)

    tokenizer = save_tokenizer("base")
    model = get_peft_model(bert(), LoraConfig(r=2, task_type="SEQ_CLS"))
    columns = {"mood": {"categories": ["glad", "sad"]}}
    run = fedpriv.run(experiment(model, label="mood", columns=columns), out="run")
    assert run.summary["engine"]["kernel"] == "batched"
    by_peft = PeftModel.from_pretrained(bert(), "run").eval()
    chances = by_peft(**tokenizer(["bad dark"], return_tensors="pt")).logits.softmax(1)
    for own in (run, fedpriv.load("run", model=model)):
        found = own.predict(["bad dark"])["probability of sad"][0]
        assert found == pytest.approx(chances[0, 1].item(), abs=1e-6)
    assert not torch.equal(by_peft.classifier.weight, model.classifier.weight)
