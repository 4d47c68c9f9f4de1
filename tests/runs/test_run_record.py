"""A run's summary says which variant ran, and claims no more than that earned."""

import pytest
from resumable import EXPERIMENTS

import fedpriv
from fedpriv.settings import plugins


@pytest.mark.parametrize("rule", plugins.installed("rule"))
def test_it_gives_the_rule_with_each_of_its_options(tiny, rule):
    changes = {"rounds": 1, "strategy": {"rule": rule, "malicious": 1}}
    recorded = fedpriv.run(tiny, overrides=changes).summary["strategy"]
    defaults = plugins.installed("rule")[rule].load()().model_dump(exclude_none=True)
    assert (recorded["rule"], recorded.get("rule_options", {})) == (rule, defaults)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("fedceo central", {"personalize": False, "relative_threshold": 0.02}),
        ("cafcor correlated", {"rule": "caf", "momentum": 0.9, "malicious": 1}),
        ("private-fedrep linear", {"form": "linear", "batches": "same"}),
        ("private-fedrep heads", {"form": "neural", "batches": "disjoint"}),
        ("secemb distributed", {"layout": "bucketed"}),
    ],
)
def test_it_gives_the_variant_that_the_defaults_chose(tiny, name, variant):
    summary = fedpriv.run(tiny, overrides=EXPERIMENTS[name] | {"rounds": 1}).summary
    assert summary["strategy"].items() >= variant.items()


@pytest.mark.parametrize("encoder", ["top-k", "quantise"])
def test_clipping_and_compressing_without_noise_is_no_guarantee(tiny, encoder):
    run = fedpriv.run(tiny, overrides={"privacy.encoder": encoder, "privacy.clip_norm": 0.1})
    assert [claim["epsilon"] for claim in run.summary["privacy"]] == [None, None]
    assert "no DP guarantee" in repr(run)
