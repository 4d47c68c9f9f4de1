"""The manual's examples run, and its tables agree with the code."""

import re
import shlex
import tomllib

import pytest

import fedpriv
from fedpriv.experiment import sections
from fedpriv.experiment.tables import TopSettings
from fedpriv.report.numbers import rounded_up
from fedpriv.settings import plugins
from fedpriv.studies.arms import arms_of
from fedpriv.studies.reading import read_study
from support import ROOT

PAGES = {
    path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}

# Their blocks build on each other, so tests of their own run them in order.
RUN_ELSEWHERE = ("deployment.md", "plugins.md", "tutorial.md")


def examples(language):
    return [
        pytest.param(block, id=f"{path.stem}-{number}")
        for path, text in sorted(PAGES.items())
        if path.name not in RUN_ELSEWHERE
        for number, block in enumerate(re.findall(f"```{language}\n(.*?)```", text, re.DOTALL))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("block", examples("python"))
def test_a_python_example_runs(block):
    names = {}
    exec(block, names)
    assert names["fedpriv"] is fedpriv


@pytest.mark.slow
@pytest.mark.parametrize("block", examples("toml"))
def test_an_example_experiment_learns(block):
    content = tomllib.loads(block)
    if "base" in content:
        # A whole study takes minutes, so its first run stands for it.
        content = arms_of(read_study(content))[0].candidates[0].content
    summary = fedpriv.run(content).summary
    assert summary["status"] == "completed"
    scores = summary["utility"]
    assert scores["accuracy"] > 0.3 if "accuracy" in scores else scores.get("rmse", 1) < 0.98


@pytest.mark.slow
@pytest.mark.parametrize("block", examples("console"))
def test_an_example_command_succeeds(block, command):
    for line in block.splitlines():
        prompt, program, *arguments = shlex.split(line)
        assert (prompt, program, command(*arguments).status) == ("$", "fedpriv", 0)


def test_ci_runs_the_readmes_test_command():
    _, test_command = re.findall("```sh\n(.*?)```", PAGES[ROOT / "README.md"], re.DOTALL)
    assert (ROOT / ".ci/run").read_text().endswith(test_command)


def test_every_setting_and_part_is_in_the_manual():
    classes = [TopSettings, *sections.FIXED.values()]
    names = {name for kind in plugins.KINDS if kind != "client" for name in plugins.installed(kind)}
    for section, kind in sections.PLUGIN_KINDS.items():
        classes += [sections.settings_class(section, {"name": n}) for n in plugins.installed(kind)]
    names |= {key for settings in classes for key in settings.model_fields}
    mentioned = set(re.findall(r"`(?:\w+\.)?([\w-]+)`", "".join(PAGES.values())))
    assert names - mentioned == set()


def test_the_table_of_epsilons_is_what_the_accountant_gives():
    for sampling, rate in (("poisson", 0.1), ("fixed", 0.1), ("all", 1)):
        common = {"sampling": sampling, "rate": rate, "noise_multiplier": 2, "rounds": 100}
        cells = [
            rounded_up(fedpriv.epsilon(**common, delta=1e-5, adjacency=adjacency))
            for adjacency in ("add-remove", "zero-out", "replace")
        ]
        assert f"| {' | '.join(cells)} |" in PAGES[ROOT / "docs/privacy.md"]


def test_every_link_leads_to_a_file():
    links = [(path, link) for path in PAGES for link in re.findall(r"\]\(([^)#]+)", PAGES[path])]
    assert links
    assert [link for path, link in links if not (path.parent / link).exists()] == []
