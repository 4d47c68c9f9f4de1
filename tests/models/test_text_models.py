"""The built-in networks for texts and images, trained, stored, applied and attacked."""

import numpy as np
import pytest
import torch
from texts import NO_NOISE, QUICK, notes, write
from torch import nn
from torch.nn import functional

import fedpriv
from fedpriv import InputError
from fedpriv.models.residual import ResNet
from fedpriv.models.sequences import Lstm, Transformer
from support import leakage_of


def experiment(model, rounds=3, frame=None, **data):
    (notes() if frame is None else frame).to_csv("notes.csv", index=False)
    return QUICK | {
        "rounds": rounds,
        "data": {"path": "notes.csv", "text_column": "note", "client_column": "site", **data},
        "model": model,
        "training": {"learning_rate": 0.5, "epochs": 2, "batch_size": 8},
        "privacy": NO_NOISE,
    }


@pytest.mark.parametrize("kind", [Lstm, Transformer])
def test_neither_padding_nor_a_later_token_changes_an_output(kind):
    ids = torch.randint(1, 9, (4, 6), generator=torch.Generator().manual_seed(0))
    classifier = kind(vocabulary=9, layers=2).build((10,), 3)
    torch.testing.assert_close(classifier(functional.pad(ids, (0, 4))), classifier(ids))
    masked = classifier(functional.pad(ids, (0, 4), value=5), (torch.arange(10) < 6).expand(4, 10))
    torch.testing.assert_close(masked, classifier(ids))
    assert classifier(torch.zeros_like(ids)).isfinite().all()
    language = kind(each_token=True).build((6,), 9)
    torch.testing.assert_close(language(ids)[:, :4], language(ids[:, :4]))


def test_the_resnet_keeps_rows_apart_and_takes_any_size():
    network = ResNet().build((3, 32, 32), 10).train()
    images = torch.randn(3, 3, 9, 14, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(network(images)[1:2], network(images[1:2]))
    assert network(images).shape == (3, 10)
    with pytest.raises(InputError, match="takes images"):
        ResNet().build((20,), 2)


def test_a_classifier_learns_and_labels_new_texts_in_any_form():
    content = experiment({"name": "transformer", "width": 16}, 8, label="mood", length=32)
    assert fedpriv.run(content, out="run").summary["utility"]["accuracy"] > 0.9
    new, run = notes(6, seed=1), fedpriv.load("run")
    new.to_csv("new.csv")
    write({f"new/{number}.txt": text for number, text in enumerate(new.note)})
    for form in ("new.csv", "new", new, new.note.tolist()):
        assert run.predict(form).prediction.tolist() == new.mood.tolist()


def test_a_language_model_scores_new_texts_as_plain_torch_does():
    fedpriv.run(experiment({}, length=8, characters="abdefgiklmnorsuwy "), out="run")
    run, text = fedpriv.load("run"), "sunny fine well good"
    tokens = torch.tensor([0, *("abdefgiklmnorsuwy ".index(c) + 2 for c in text), 0])
    logits = torch.cat([run.model(window[None])[0] for window in tokens[:-1].split(8)])
    found = run.predict([text, ""])
    expected = functional.cross_entropy(logits, tokens[1:]).exp().item()
    assert found.perplexity[0] == pytest.approx(expected, rel=1e-5)
    assert found.prediction[0] == ["", "\ufffd", *"abdefgiklmnorsuwy "][logits[-1].argmax()]
    assert np.isnan(found.perplexity[1]) and run.summary["utility"]["perplexity"] < 20


class LooksAhead(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embedding = nn.Embedding(classes, 4)
        self.lstm = nn.LSTM(4, 4, batch_first=True, bidirectional=True)
        self.output = nn.Linear(8, classes)

    def forward(self, ids):
        return self.output(self.lstm(self.embedding(ids))[0])


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ({"name": LooksAhead}, {}, "lets a token see later ones"),
        ({"name": "mlp"}, {"label": "mood"}, "numbers of tokens as amounts"),
        ({"name": "transformer", "heads": 5}, {}, "does not divide"),
    ],
)
def test_a_model_that_cannot_learn_from_texts_is_refused(model, data, message):
    with pytest.raises(InputError, match=message):
        fedpriv.run(experiment(model, **data))


@pytest.mark.parametrize("data", [{}, {"label": "mood"}])
def test_membership_finds_the_texts_that_a_model_has_learnt_by_heart(data):
    """Texts and labels are random, so only memory can tell. By chance the AUC is 0.5 +- 0.07."""
    generator = np.random.default_rng(0)
    frame = notes(80).assign(
        note=["".join(generator.choice(list("abcdefgh"), 7)) for _ in range(80)], site=0
    )
    frame.loc[:3, "note"] = ""
    content = experiment({"name": "lstm"}, 1, frame, **data)
    content["data"] |= {"characters": "abcdefgh", "length": 8, "test_share": 0.5}
    content["training"] = {"optimizer": "adam", "learning_rate": 0.03, "epochs": 40}
    content["training"]["batch_size"] = 40
    attacks = [{"name": "membership", "method": "loss"}, {"name": "membership", "references": 2}]
    found = leakage_of(content, *attacks)
    assert [entry["verdict"] for entry in found] == ["leakage found"] * 2
    assert all(entry["value"] > 0.7 for entry in found)


@pytest.mark.parametrize(("data", "others"), [({}, 0), ({"label": "mood"}, 3)])
def test_the_usual_attacks_work_on_texts_or_say_that_they_do_not_apply(data, others):
    content = experiment({}, 1, notes(24), length=8, **data)
    fedpriv.run(content, out="run")
    membership, *rest = fedpriv.attack("run").summary["leakage"]
    assert membership["metric"] == "auc"
    assert [entry["verdict"] for entry in rest] == ["not applicable"] * others
