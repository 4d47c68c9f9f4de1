"""Any experiment runs as an ordinary ServerApp and ClientApp, with its noise and ledger."""

import pytest
import torch

import fedpriv
from deployments import five_strategies, images
from fedpriv.flower import experiment_apps
from fedpriv.simulation.ray_runtime import ray_runtime


def noisy(folder):
    """The five strategies, each with noise that follows the seed."""
    experiments = five_strategies(folder)
    experiments["secemb"]["privacy"] = {"mode": "distributed"}
    for experiment in experiments.values():
        experiment["privacy"]["noise_multiplier"] = 0.5
    return experiments


def assert_same_run(folder, experiment):
    theirs, ours = fedpriv.load(folder), fedpriv.run(experiment)
    assert theirs.summary["privacy"] == ours.summary["privacy"]
    assert theirs.summary["privacy"][0]["epsilon"] > 0
    for key in ("client_updates", "bytes_up", "bytes_down"):
        assert theirs.summary["cost"][key] == ours.summary["cost"][key]
    torch.testing.assert_close(
        theirs.model.state_dict(), ours.model.state_dict(), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("name", list(noisy("")))
def test_a_strategy_gives_the_simulators_model_and_claims(name, small_data):
    experiment = noisy(small_data)[name]
    nodes = experiment["data"]["clients"] + (name == "secemb")
    fedpriv.simulate(*experiment_apps(experiment, out="run"), nodes)
    assert_same_run("run", experiment)


def test_the_server_signs_with_the_key_that_it_is_given(small_data, command):
    for name in ("owner.key", "other.key"):
        command("keygen", name)
    experiment = images(small_data)
    apps = experiment_apps(experiment, out="run", key="owner.key")
    fedpriv.simulate(*apps, experiment["data"]["clients"])
    assert fedpriv.verify("run", key="owner.key.pub")
    assert not fedpriv.verify("run", key="other.key.pub")


@pytest.mark.long
def test_flowers_own_simulation_runs_them(small_data, tmp_path):
    from flwr.simulation import run_simulation

    experiment = noisy(small_data)["secemb"]
    apps = experiment_apps(experiment, out=tmp_path / "run")
    with ray_runtime(cpus=1, object_store_bytes=200 * 10**6):
        run_simulation(*apps, 4, backend_config={"client_resources": {"num_cpus": 1}})
    assert_same_run(tmp_path / "run", experiment)


def test_what_cannot_run_there_is_refused(small_data):
    with pytest.raises(fedpriv.InputError, match="own simulator can do attacks"):
        experiment_apps("quickstart", out="run")
    with pytest.raises(fedpriv.InputError, match="the Grid has 3 nodes"):
        fedpriv.simulate(*experiment_apps(images(small_data), out="run"), 3)
