"""What TensorBoard and MLflow are sent, read back with those libraries."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
from visits import COLUMNS, experiment_for, visits

import fedpriv
from fedpriv.experiment.schema import load_experiment
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.runner import carry_out
from fedpriv.tracking.logs import MlflowLog, TensorBoardLog
from fedpriv.watcher import Watcher
from support import CENTRAL

pytestmark = pytest.mark.slow

SEED = 987654321
PRIVATE = CENTRAL | {"seed": SEED, "rounds": 4}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """Making one takes seconds, so the tests share it, each with an experiment of its own."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'mlflow.db'}"


@pytest.fixture
def tracked(database, tmp_path):
    return {
        "tracking": {"tensorboard": "board", "mlflow": database, "mlflow_experiment": tmp_path.name}
    }


@pytest.fixture
def logged(database, tmp_path):
    """Returns, for each tracker, each run's name with its curves and all its text."""

    def from_tensorboard():
        from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
        from tensorboard.util.tensor_util import make_ndarray

        board = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "board")).Reload()
        for name, found in board.Runs().items():
            curves, text = {}, ""
            for tag in found["tensors"]:
                plugin = board.SummaryMetadata(name, tag).plugin_data
                points = [(e.step, e.tensor_proto) for e in board.Tensors(name, tag)]
                if plugin.plugin_name == "scalars":
                    curves[tag] = [(step, make_ndarray(value).item()) for step, value in points]
                else:
                    text += str([plugin.content, [value.string_val[:] for _, value in points]])
            yield name.rpartition("-")[0], curves, text

    def from_mlflow():
        client = client_of(database)
        for run in client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id]):
            histories = (
                client.get_metric_history(run.info.run_id, key) for key in run.data.metrics
            )
            curves = {h[0].key: sorted((m.step, m.value) for m in h) for h in histories}
            yield run.info.run_name, curves, f"{run.data.params} {run.data.tags} {run.info.status}"

    return lambda: [list(from_tensorboard()), list(from_mlflow())]


def client_of(database):
    import mlflow

    return mlflow.MlflowClient(database)


def curve_of(run, key):
    return [(line["round"], pytest.approx(line[key])) for line in run.metrics]


def test_both_get_the_curves_and_claims_and_nothing_outside_the_guarantee(
    tiny, tracked, logged, tmp_path
):
    run = fedpriv.run(tiny, overrides=PRIVATE | tracked, out="mine")
    fedpriv.run(tiny, overrides=PRIVATE, out="untracked")
    for file in ("model.safetensors", "ledger.jsonl"):
        assert (tmp_path / "mine" / file).read_bytes() == (
            tmp_path / "untracked" / file
        ).read_bytes()
    run_id = json.loads((tmp_path / "mine/ledger.jsonl").read_text().splitlines()[0])["run"]
    for ((name, curves, text),) in logged():
        assert name == "mine"
        assert curves["utility/accuracy"] == curve_of(run, "accuracy")
        assert curves["privacy/epsilon_public"] == curve_of(run, "epsilon")
        assert curves["result/epsilon_public"] == curve_of(run, "epsilon")[-1:]
        assert {tag.partition("/")[0] for tag in curves} - {"round"} == {
            "utility",
            "privacy",
            "result",
        }
        assert curves["result/epsilon_is_simulated"] == [(4, 1)]
        assert "result/epsilon_public (simulated)" in text
        assert "result/epsilon_server" not in curves
        assert "unit client, adjacency add-remove, delta 1e-05" in text
        assert "privacy.clip_norm" in text and "guesses the seed" in text
        assert str(SEED) not in text and run_id[:8] not in text
    assert "FINISHED" in text
    assert not (tmp_path / "mlruns").exists()


def test_no_digest_and_no_cell_of_own_rows_is_sent(tracked, logged):
    frame = visits()
    frame.loc[0, "outcome"] = None
    data = {"frame": frame, "label": "outcome", "client_column": "hospital", "columns": COLUMNS}
    changes = CENTRAL | tracked | {"rounds": 1, "tracking.not_private": True}
    warnings = fedpriv.run(experiment_for(**data), overrides=changes).summary["warnings"]
    assert warnings
    for ((_, curves, text),) in logged():
        assert "data.label" in text
        assert not any(warning[:40] in text for warning in warnings)
        assert not re.search("[0-9a-f]{40}|North|simulated", f"{text} {curves}")


def test_on_request_the_rest_is_sent_with_its_label(tiny, tracked, logged):
    run = fedpriv.run(tiny, overrides=PRIVATE | tracked | {"tracking.not_private": True})
    shares = [
        (line["round"], pytest.approx(line["not_private"]["clipped_share"])) for line in run.metrics
    ]
    for ((_, curves, text),) in logged():
        assert curves["not_private/updates/clipped_share"] == shares
        assert curves["not_private/cost/client_updates"] == [(4, 20)]
        assert "not_private/seed" in text and str(SEED) in text


class Interrupter(Watcher):
    def round_ended(self, metrics):
        if metrics["round"] == 3:
            raise KeyboardInterrupt


def test_a_resumed_run_goes_on_in_its_log_with_each_round_once(tiny, tracked, logged):
    with pytest.raises(KeyboardInterrupt):
        carry_out(load_experiment(tiny, PRIVATE | tracked), RunFolder("mine"), Interrupter())
    assert "KILLED" in logged()[1][0][2]
    run = fedpriv.run(out="mine", resume=True, overrides={"evaluation.per_client": False})
    for ((_, curves, _),) in logged():
        assert curves["utility/accuracy"] == curve_of(run, "accuracy")
    assert "FINISHED" in logged()[1][0][2]


def test_a_study_logs_each_cell_once_and_its_tuning_only_on_request(
    tiny, tracked, logged, tmp_path
):
    study = {
        "base": tiny,
        "set": CENTRAL,
        "seeds": [SEED, 5],
        "variants": [{"name": "a/../b"}],
        "tune": {"privacy.clip_norm": [0.1, 1.0]},
    }
    for _ in range(2):
        fedpriv.compare(study, overrides=tracked, out="study")
    cells = [json.loads(path.read_text()) for path in tmp_path.glob("study/cells/*.json")]
    assert [sorted(cell) for cell in cells] == [["format", "summary"]] * 4
    scores = [pytest.approx(cell["summary"]["utility"]["accuracy"]) for cell in cells]
    for runs, variant in zip(logged(), ["a_.._b", "a/../b"], strict=True):
        assert sorted(name for name, *_ in runs) == [f"study/{variant}/repeat {n}" for n in (1, 2)]
        assert all(curves["utility/accuracy"][-1][1] in scores for _, curves, _ in runs)
        assert str(SEED) not in str(runs)
    fedpriv.compare(study | {"seeds": [5]}, overrides=tracked | {"tracking.not_private": True})
    for runs in logged():
        assert sum(name.startswith("study/not_private/tuning/") for name, *_ in runs) == 2


@pytest.mark.parametrize(("broken", "other"), [(TensorBoardLog, 1), (MlflowLog, 0)])
def test_a_tracker_that_fails_costs_neither_the_run_nor_the_other(
    tiny, tracked, logged, monkeypatch, broken, other
):
    def add(self, round, numbers):
        if round > 1:
            raise OSError("It has gone.")

    monkeypatch.setattr(broken, "add", add)
    run = fedpriv.run(tiny, overrides=PRIVATE | tracked)
    assert run.summary["status"] == "completed"
    assert sum("It has gone." in warning for warning in run.summary["warnings"]) == 1
    assert logged()[other][0][1]["utility/accuracy"] == curve_of(run, "accuracy")


@pytest.mark.parametrize(
    ("table", "missing", "message"),
    [
        ({"tensorboard": "board"}, "tensorboardX", r'pip install "PATH\[tensorboard\]"'),
        ({"mlflow": "sqlite:///m.db"}, "mlflow", r'pip install "PATH\[mlflow\]"'),
        ({"tensorboard": "file/board"}, None, "cannot be written to"),
        ({"tensorboard": "s3://bucket"}, None, "is a URL"),
        ({"mlflow": "mlruns"}, None, "neither a server nor a database file"),
        ({"mlflow": "http://me:word@127.0.0.1:9"}, None, "MLFLOW_TRACKING_PASSWORD"),
        ({"tensorbord": "board"}, None, "Did you mean tracking.tensorboard"),
    ],
)
def test_a_tracker_that_cannot_work_is_refused_before_any_run(
    tiny, tmp_path, monkeypatch, table, missing, message
):
    (tmp_path / "file").touch()
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.run(tiny | {"tracking": table}, out="run")
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.compare({"base": tiny | {"tracking": table}, "seeds": [0]}, out="study")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


PROGRAM = """
import json, sys
seen = set()

def watch(event, arguments):
    if event == "socket.getaddrinfo":
        seen.add(f"{arguments[0]}:{arguments[1]}")
        raise OSError("This test allows no connection.")

sys.addaudithook(watch)
from fedpriv import InputError
from fedpriv.tracking.logs import MlflowLog
try:
    MlflowLog(sys.argv[1], "mine")
except InputError as error:
    from mlflow.telemetry import get_telemetry_client
    print(json.dumps([sorted(seen), repr(get_telemetry_client()), str(error)]))
"""


def test_mlflow_has_no_telemetry_and_asks_only_for_the_given_server(tmp_path):
    """It runs apart, since MLflow sends no telemetry under pytest anyway."""
    with socket.create_server(("127.0.0.1", 0)) as own:
        place = f"127.0.0.1:{own.getsockname()[1]}"
        clean = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
        clean |= {
            "MLFLOW_TRACKING_URI": "sqlite:///other.db",
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        }
        printed = subprocess.check_output(
            [sys.executable, "-c", PROGRAM, f"http://{place}"], env=clean
        )
    seen, telemetry, error = json.loads(printed)
    assert (seen, telemetry) == ([place], "None")
    assert "cannot be used" in error
    assert list(tmp_path.iterdir()) == []
