"""Sites that each read their own texts."""

import pytest
from texts import notes, write

import deployments
import fedpriv
from deployments import DirectLink
from fedpriv.deploy.adapting import SitesOwnFiles

RECORDS = {"mode": "local", "unit": "record", "noise_multiplier": 0.3, "clip_norm": 1.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        {"one_text_per": "line"},
        pytest.param(
            {"text_column": "note", "label": "mood", "columns": {"mood": {"type": "category"}}},
            marks=pytest.mark.long,
        ),
    ],
)
def test_sites_train_and_score_on_texts_that_the_server_never_sees(data, tmp_path):
    experiment = {
        "rounds": 2,
        "data": data | {"length": 6},
        "model": {"name": "lstm", "width": 4},
        "training": {"learning_rate": 2.0, "steps": 1, "batch_size": 40},
        "privacy": RECORDS,
    }
    folder = deployments.write(tmp_path / "d", experiment, own=SitesOwnFiles(rows=[100, 100]))
    for site in range(2):
        rows, path = notes(100, seed=site), folder / f"site-{site}/texts.txt"
        write({path: rows.to_csv(index=False) if "label" in data else "\n".join(rows.note)})
        deployments.edit(folder / f"site-{site}/site.toml", data=path.name)
    summary = DirectLink(folder).run().summary
    assert summary["status"] == "completed" and "scores" in summary
    found = fedpriv.load(deployments.run_folder(folder / "server")).predict(["good fine"])
    if "label" in data:
        assert list(found.columns[-2:]) == ["probability of glad", "probability of sad"]
    else:
        # A model that has learnt nothing spreads its bets over all 257 tokens.
        assert found.perplexity[0] < 240
