"""The manual's example with a pretrained backbone. It downloads the model."""

import re

import pytest

from support import ROOT


@pytest.mark.long
def test_a_private_head_learns_on_a_frozen_backbone():
    pytest.importorskip("transformers")
    page = (ROOT / "docs/guides/models.md").read_text(encoding="utf-8")
    names = {"__name__": "__main__"}
    (example,) = re.findall("```py\n(.*?)```", page, re.DOTALL)
    exec(example, names)
    summary = names["run"].summary
    assert summary["model"]["parameters"] == 5130
    assert summary["engine"]["kernel"].startswith("stacked; the frozen")
    assert all(3.9 < claim["epsilon"] <= 4 for claim in summary["privacy"])
    assert summary["utility"]["accuracy"] > 0.7
