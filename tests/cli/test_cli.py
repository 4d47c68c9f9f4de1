import json
import re
import subprocess
import sys

import pytest
import tomli_w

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
    assert result.err.startswith("Warning: The files in data.path")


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
