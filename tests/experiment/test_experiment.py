"""Reading, overriding and checking experiments."""

import math
import tomllib

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

import fedpriv
from fedpriv import InputError
from fedpriv.experiment.reading import parse_overrides, ready_experiments
from fedpriv.experiment.schema import load_experiment
from fedpriv.settings.base import show

QUICKSTART = ready_experiments()["quickstart"]
GIVEN_NOISE = {"privacy.noise_multiplier": 2.0}


def resolved(overrides=None, source="quickstart"):
    return load_experiment(source, GIVEN_NOISE | (overrides or {})).content()


ADAPTIVE, LOCAL = {"privacy.clipping": "adaptive"}, {"privacy.mode": "local"}
NUMERIC_PRIVACY_KEYS = {
    "privacy.epsilon": {},
    "privacy.noise_multiplier": {},
    "privacy.delta": {},
    "privacy.clip_norm": {},
    "privacy.clip_quantile": ADAPTIVE,
    "privacy.clip_learning_rate": ADAPTIVE,
    "privacy.clip_count_std": ADAPTIVE,
    "privacy.max_participations": LOCAL,
    "privacy.client_budget": LOCAL | GIVEN_NOISE,
    "sampling.rate": {},
    "sampling.clients_per_round": {"sampling.name": "fixed"},
    "rounds": {},
}


@pytest.mark.parametrize("key", NUMERIC_PRIVACY_KEYS)
@pytest.mark.parametrize("value", [math.nan, math.inf, 0, -1, True])
def test_a_bad_number_is_refused_by_key_value_and_fix(key, value):
    overrides = NUMERIC_PRIVACY_KEYS[key] | {key: value}
    if (key, value) == ("privacy.noise_multiplier", 0):
        assert load_experiment("quickstart", overrides).plan.noise_multiplier == 0
        return
    with pytest.raises(InputError) as refusal:
        load_experiment("quickstart", overrides)
    assert str(refusal.value).startswith(f"{key} = {show(value)} ")
    assert "Set it to" in str(refusal.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"privacy.epsilom": 2},
            r"epsilom = 2 is not a known setting. Did you mean privacy.epsilon\?",
        ),
        ({"privcy.mode": "none"}, r"Did you mean the table \[privacy\]"),
        ({"epsilon": 2}, r"Did you mean privacy.epsilon"),
        ({"training.rounds": 2}, "above the file's first table"),
        ({"privacy.sensitivity": 0.1}, "sensitivity = 0.1 is not a known setting"),
        ({"privacy.mode": "Central"}, 'Did you mean "central"'),
        (
            {"privacy.mode": None},
            'privacy.mode is missing. Set it to "none", "central", "local", "distributed" or',
        ),
        ({"privacy.epsilon": None}, "needs an amount of noise"),
        ({"privacy.epsilon": "4,5"}, r'epsilon = "4,5" .* written like 4 or 0.5'),
        ({"privacy.epsilon": 1, "privacy.noise_multiplier": 1}, "decide the same thing"),
        ({"privacy.mode": "none", "privacy.epsilon": 1}, "no effect unless privacy.mode"),
        ({"privacy.unit": "person"}, "Set data.person_column"),
        ({"privacy.randomizer": "gauss"}, 'Did you mean "gaussian"'),
        ({"privacy": "local"}, "Set privacy.mode instead"),
        ({"data.name": "fashion_mnist"}, 'Did you mean "fashion-mnist"'),
        ({"data.alpha": 0.1}, 'no effect unless data.partition is "dirichlet"'),
        ({"data.clients": 2.5}, "a whole number"),
        ({"strategy.name": "fed-avg"}, 'Did you mean "fedavg"'),
        ({"strategy.server_optimizer": "adamw"}, 'Did you mean "adam"'),
        ({"strategy.beta1": 0.5}, "no effect unless strategy.server_optimizer"),
        ({"model.hidden": [32]}, 'an option of "mlp"'),
        ({"model.name": "mlp", "model.hidden": [8, 0]}, r"hidden = \[8, 0\] .* a list, each item"),
        ({"model.name": "nowhere:model"}, "cannot be imported.*nowhere"),
        ({"model.name": "math:pi"}, "Give a function or a class"),
        ({"sampling.name": "fixed"}, "sampling.clients_per_round is missing"),
        ({"sampling": {"name": "fixed", "clients_per_round": 201}}, "at most 200"),
        ({"attacks": "membership"}, r"\[\[attacks\]\]"),
        ({"attacks": [{}]}, 'attacks.name is missing. Set it to .*"membership"'),
        ({"attacks.0.references": 3}, "references = 3 is odd"),
        ({"attacks.1.references": 2}, "does not name a setting"),
        ({"rounds.count": 3}, "does not name a setting"),
        ({"privacy.clipnorm": None}, "cannot be removed"),
        ({"format": 2}, "format = 2"),
    ],
)
def test_a_mistake_gets_its_fix(overrides, message):
    with pytest.raises(InputError, match=message):
        load_experiment("quickstart", overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.name": "sample_plugins:three_classes"}, r"shape \[2, 3\].*\[2, 10\]"),
        ({"model.name": "sample_plugins:wrong_inputs"}, r"does not work.*\[2, 1, 28, 28\]"),
        ({"model.name": "builtins:dict"}, "does not work"),
        ({"data.path": "missing"}, "is not a folder"),
        ({"engine.device": "cuda"}, r'engine.device = "cuda" .* sees \d+ GPUs'),
    ],
)
def test_what_shows_only_with_data_and_model_still_comes_before_any_file(
    tiny, tmp_path, overrides, message
):
    with pytest.raises(InputError, match=message):
        fedpriv.run(tiny, overrides=overrides, out="run")
    assert not (tmp_path / "run").exists()


def test_only_the_data_and_the_privacy_choice_lack_a_default():
    least = {"data": {"name": "fashion-mnist-12k"}, "privacy": {"mode": "central", "epsilon": 2}}
    content = load_experiment(least).content()
    assert (content["model"]["name"], content["data"]["features"]) == ("linear", "normalised")
    assert (content["sampling"], content["attacks"]) == ({"name": "all"}, [])
    assert load_experiment(least, {"model.name": "cnn"}).data.plugin.features == "pixels"
    for table, key in (("data", "data.name"), ("privacy", "privacy.mode")):
        with pytest.raises(InputError, match=f"{key} is missing"):
            load_experiment({name: least[name] for name in least if name != table})


def test_an_override_drops_what_it_outdates():
    assert "epsilon" not in resolved()["privacy"]
    assert "epochs" not in resolved({"training.steps": 2})["training"]
    assert resolved({"sampling.name": "all"})["sampling"] == {"name": "all"}
    base = resolved(ADAPTIVE | {"model.name": "mlp", "data.partition": "dirichlet"})
    changes = {"privacy.mode": "none", "model.name": "cnn", "data.partition": "iid"}
    content = load_experiment(base, changes).content()
    assert set(content["privacy"]) == {"mode", "unit", "randomizer", "clip_norm", "randomness"}
    assert content["model"] == {"name": "cnn"}
    assert "alpha" not in content["data"]
    assert base["privacy"]["mode"] == "central"


def test_an_override_does_not_hide_a_typing_mistake():
    content = tomllib.loads(QUICKSTART.replace("rate = 0.25", "rat = 0.25"))
    with pytest.raises(InputError, match=r"sampling\.rat "):
        load_experiment(content, {"sampling.name": "all"})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-5", 1e-5),
        ("[64, 32]", [64, 32]),
        ("local", "local"),
        ('"4"', "4"),
        (" my_module:make ", "my_module:make"),
        ("C:\\data\\a=b", "C:\\data\\a=b"),
        ("1\nseed = 2", "1\nseed = 2"),
    ],
)
def test_a_set_value_is_toml_or_else_a_bare_string(text, value):
    assert parse_overrides([f"a.b={text}"], ["c"]) == {"a.b": value, "c": None}


def test_a_notebooks_types_are_taken_as_they_are_meant(tmp_path):
    changes = {
        "rounds": np.int64(3),
        "model": {"name": "mlp", "hidden": (8, 4)},
        "data.path": tmp_path,
    }
    content = tomllib.loads(tomli_w.dumps(resolved(changes)))
    assert (content["rounds"], content["model"]["hidden"]) == (3, [8, 4])


@pytest.mark.parametrize(
    "content", [QUICKSTART.encode("utf-8-sig"), QUICKSTART.replace("\n", "\r\n").encode()]
)
def test_a_file_saved_on_windows_reads_the_same(tmp_path, content):
    (tmp_path / "mine.toml").write_bytes(content)
    assert resolved(source="mine.toml") == resolved()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (QUICKSTART.encode("utf-16"), "Save it as UTF-8"),
        (QUICKSTART.replace("0.25", "0,25").encode(), r"line 21.*like 0\.5"),
        (QUICKSTART.replace('"linear"', "\u201clinear\u201d").encode(), "straight quotes"),
        (QUICKSTART.replace("= 40", "=\xa040").encode(), r"'rounds =\\xa040'.*plain spaces"),
        (b"", 'data.name is missing. Set it to .*"fashion-mnist"'),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, content, message):
    (tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_experiment("mine.toml")


@pytest.mark.parametrize(
    ("source", "message"),
    [("quickstrat", 'Did you mean "quickstart"'), (".", "cannot be read"), (5, "not a name")],
)
def test_an_experiment_that_is_not_there_says_so(source, message):
    with pytest.raises(InputError, match=message):
        load_experiment(source)


def test_a_files_data_path_is_relative_to_the_file(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/mine.toml").write_text(QUICKSTART.replace("[data]", '[data]\npath = "idx"'))
    assert resolved(source="study/mine.toml")["data"]["path"] == str(tmp_path / "study/idx")


def all_keys():
    content = resolved(
        ADAPTIVE | {"model.name": "mlp", "poisoning": {"name": "alie", "clients": 1}}
    )
    tables = {name: table for name, table in content.items() if isinstance(table, dict)}
    return [*content, *(f"{name}.{key}" for name, table in tables.items() for key in table)]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text("ab .", max_size=3)
    | st.dates(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("name"), inner),
    max_leaves=3,
)


@pytest.mark.parametrize("key", all_keys())
@given(value=VALUES)
def test_any_value_is_refused_clearly_or_resolves_to_a_fixed_point(key, value):
    try:
        content = resolved({key: value})
    except InputError as refusal:
        assert str(refusal).endswith((".", "?"))
    else:
        assert load_experiment(tomllib.loads(tomli_w.dumps(content))).content() == content


def test_a_stored_local_experiment_can_be_switched_to_central():
    experiment = load_experiment(resolved(LOCAL), {"privacy.mode": "central"})
    assert experiment.privacy.max_participations is None
    assert experiment.warnings == [
        "privacy.max_participations has no effect where the server adds the noise."
    ]
