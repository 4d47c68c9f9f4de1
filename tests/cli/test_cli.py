import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tomli_w
from faults import small

import fedpriv
from fedpriv.report.text import rounded_up


@pytest.fixture
def tiny_file(tiny, tmp_path):
    (tmp_path / "tiny.toml").write_text(tomli_w.dumps(tiny))
    return "tiny.toml"


def test_help_and_version_load_no_heavy_library():
    program = (
        "import sys, atexit; from fedpriv.cli.app import main;"
        "atexit.register(lambda: print(sorted("
        "{'torch', 'ray', 'flwr', 'matplotlib', 'scipy'} & set(sys.modules)))); main()"
    )
    for flag, expected in (("--help", "budget"), ("--version", f"fedpriv {fedpriv.__version__}")):
        done = subprocess.run([sys.executable, "-c", program, flag], capture_output=True, text=True)
        assert expected in done.stdout
        assert done.stdout.endswith("[]\n")


def test_a_piped_run_prints_plain_lines_and_the_closing_table(command, tiny_file):
    result = command(
        "run", tiny_file, "--set", "privacy.mode=central", "--set", "privacy.epsilon=2"
    )
    assert result.status == 0
    assert "\x1b" not in result.out
    assert re.search(
        r"^round 2/2: accuracy \d+\.\d%, epsilon 1\.99\d \(simulated\)$", result.out, re.MULTILINE
    )
    assert re.search(r"public +epsilon 1\.99\d, delta 1e-05 \(one client, add-remove\)", result.out)
    assert re.search(r"server +no DP guarantee", result.out)
    assert all(group in result.out for group in ("Utility", "Privacy", "Leakage", "Cost"))
    assert "Warning: The files in data.path" in result.err


def test_a_terminal_gets_a_bar(command, tiny_file, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"Training.*2/2.*accuracy.*no DP guarantee", command("run", tiny_file).out)


def test_each_run_gets_a_folder_of_its_own(command, tiny_file, tmp_path):
    assert [command("run", tiny_file).status for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["tiny", "tiny-2"]
    assert command("run", tiny_file, "--out", "runs/tiny").status == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--set", "privacy.epsilon=nan"], "privacy.epsilon = nan is not valid. Set it to"),
        (["run", "--set", "privacy.epsilon"], "is not KEY=VALUE"),
        (["run", "--unset", "privacy.mode"], "privacy.mode is missing"),
        (["run", "missing.toml"], "neither a file nor a ready experiment"),
        (["budget"], "nothing to price"),
        (["budget", "--set", "rounds=3"], "Name one"),
        (["budget", "--epsilon", "1"], "--rounds is missing"),
        (
            ["budget", "--rounds", "1"],
            "Set --epsilon, the target for the whole run, or --noise-multiplier",
        ),
        (["budget", "--rounds", "1", "--epsilon", "1", "--rate", "2"], "--rate = 2.0 is not valid"),
        (["budget", "--rounds", "0", "--epsilon", "1"], "--rounds = 0"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_no_file(command, tmp_path, arguments, message):
    result = command(*arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert list(tmp_path.iterdir()) == []


def test_a_client_that_raises_exits_1_with_its_traceback(command, tiny_file, sample_plugins):
    result = command("run", tiny_file, "--set", "strategy.name=raising", "--set", "rounds=9")
    assert result.status == 1
    assert re.search(r"Round 3 failed.*sample_plugins.py.*ZeroDivisionError", result.err, re.DOTALL)


def test_a_run_that_diverges_exits_1_and_names_the_round(command, tiny_file):
    noise = ("--set", "privacy.mode=central", "--set", "privacy.noise_multiplier=1e60")
    result = command("run", tiny_file, *noise)
    assert result.status == 1
    assert "diverged in round 1" in result.err


def test_budget_goes_both_ways_and_says_what_epsilon_means(command):
    forward = json.loads(
        command("budget", "--noise-multiplier", 1.0812, "--rounds", 1, "--json").out
    )
    assert forward["privacy"][0]["epsilon"] == pytest.approx(4, abs=1e-3)
    assert forward["advantage"] == pytest.approx(
        {"this_mechanism": 0.356, "any_mechanism": 0.964}, abs=1e-3
    )
    backward = command("budget", "--epsilon", 4, "--rate", 0.1, "--rounds", 100).out
    assert re.search(r"Noise multiplier +1\.386", backward)
    assert "advantage" in backward


def test_budget_prices_an_experiment_as_a_run_would(command, tiny, tiny_file):
    flags = ("--mode", "local", "--epsilon", 8, "--sampling", "poisson", "--rounds", 9)
    priced = json.loads(command("budget", tiny_file, *flags, "--json").out)
    changes = {"privacy": {"mode": "local", "epsilon": 8}, "sampling.name": "poisson", "rounds": 9}
    summary = fedpriv.run(tiny, overrides=changes).summary
    assert priced["privacy"] == summary["privacy"]
    assert priced["noise_multiplier"] == summary["mechanism"]["noise_multiplier"]


def test_list_shows_every_kind_of_part(command):
    listed = command("list").out.split()
    assert {"quickstart", "fedavg", "laplace", "poisson", "cnn", "mnist", "membership"} <= set(
        listed
    )


@pytest.mark.parametrize(
    ("value", "text"), [(3.99901, "4"), (2.0001, "2.001"), (0.1, "0.1"), (0.0, "0")]
)
def test_a_printed_epsilon_is_never_rounded_down(value, text):
    assert rounded_up(value) == text


@pytest.fixture
def prices(monkeypatch):
    """An experiment on two files of its own, whose labels need more than seven digits."""
    monkeypatch.setattr("fedpriv.runs.runner.render_page", lambda *_: "report")
    for name, rows in (("a.csv", range(20)), ("b.csv", range(20, 40))):
        Path(name).write_text("x,y\n" + "".join(f"{n},{123456789 + n / 4}\n" for n in rows))
    data = {"path": "a.csv", "label": "y", "clients": 2}
    return {"rounds": 2, "data": data, "privacy": {"mode": "none"}}


def test_predict_prints_every_digit(command, prices):
    expected = fedpriv.run(prices, out="run").predict("b.csv")["prediction"].tolist()
    printed = command("predict", "run", "b.csv").out.splitlines()[1:]
    assert [float(row.split(",")[1]) for row in printed] == expected
    assert len(set(expected)) == 20


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ({}, "attack run --attack inversion --set attacks.0.clients=1"),
        ({}, "forget run --client 0"),
        ({"path": ["a.csv", "b.csv"], "clients": None}, "run run --resume"),
        ({"path": "b.csv", "test_path": "a.csv"}, "run run --resume"),
    ],
)
def test_the_set_that_is_named_for_a_moved_file_mends_it(command, prices, files, line):
    fedpriv.run(prices | {"data": prices["data"] | files}, out="run")
    Path("there").mkdir()
    Path("a.csv").rename("there/a.csv")
    refused = command(*line.split())
    assert refused.status == 2
    advice = re.search(r"add (--set .*), or give", refused.err)[1].replace("NEW_FOLDER", "there")
    assert command(*line.split(), *shlex.split(advice)).status == 0


@pytest.mark.parametrize(
    ("randomness", "lost", "status"),
    [("secure", [], 0), ("seeded", ["checkpoint"], 0), ("secure", ["checkpoint"], 2)],
)
def test_resuming_restores_a_finished_runs_missing_model(command, prices, randomness, lost, status):
    privacy = {"mode": "local", "noise_multiplier": 1, "randomness": randomness}
    fedpriv.run(small(3, privacy=privacy), out="run")
    before = {path: path.read_bytes() for path in Path("run").iterdir() if path.stem not in lost}
    for name in ("model", *lost):
        Path(f"run/{name}.safetensors").unlink()
    done = command("run", "run", "--resume")
    assert (done.status, "restored" in done.err) == (status, not status)
    if status:
        del before[Path("run/model.safetensors")]
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_resuming_names_a_model_that_is_not_the_runs_and_leaves_it(command, prices):
    fedpriv.run(small(1), out="run")
    Path("run/model.safetensors").write_text("cut")
    done = command("run", "run", "--resume")
    assert (done.status, "Move it away" in done.err) == (2, True)
    assert Path("run/model.safetensors").read_text() == "cut"


def test_a_legacy_code_page_and_control_characters_in_a_name_break_nothing(command, monkeypatch):
    variants = [{"name": "ε\x00\x1b[2J\n"}, {"name": "é\x0b\uffff", "set": {"rounds": 2}}]
    study = {"base": small(1), "seeds": [0], "variants": variants}
    Path("s.toml").write_text(tomli_w.dumps(study), encoding="utf-8")
    with Path("out.txt").open("w", encoding="cp1252") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        assert command("compare", "s.toml", "--out", "study").status == 0
    assert rb"\u03b5\x00\x1b[2J\n" in Path("out.txt").read_bytes()
    assert r"é\x0b\uffff" in Path("out.txt").read_text("cp1252")
    for name in ("table.csv", "table.tex", "report.html"):
        assert not re.search("[\x00\x0b\x1b\uffff]", Path("study", name).read_text("utf-8"))
    figures = list(Path("study").rglob("*.svg"))
    assert figures and all(map(ElementTree.parse, figures))
