"""Which class describes each table of an experiment."""

from collections.abc import Mapping
from typing import Any

from fedpriv.data.kinds import usual_name
from fedpriv.errors import InputError
from fedpriv.experiment.tables import EngineSettings, EvaluationSettings, TrainingSettings
from fedpriv.guard.settings import GuardSettings
from fedpriv.privacy.settings import PrivacySettings
from fedpriv.settings import plugins
from fedpriv.settings.base import Settings
from fedpriv.tracking.settings import TrackingSettings

FIXED: dict[str, type[Settings]] = {
    "training": TrainingSettings,
    "privacy": PrivacySettings,
    "guard": GuardSettings,
    "evaluation": EvaluationSettings,
    "engine": EngineSettings,
    "tracking": TrackingSettings,
}
# In these tables `name` picks a plugin of some kind, and the other keys are its options.
PLUGIN_KINDS = {
    "data": "dataset",
    "model": "model",
    "sampling": "sampler",
    "strategy": "strategy",
    "poisoning": "poisoner",
    "attacks": "attack",
}
NAMES = (*FIXED, *PLUGIN_KINDS)
# The core names no other strategy.
DEFAULT_STRATEGY = "fedavg"


def plugin_name(section: str, table: Mapping[str, Any]) -> Any:
    """Returns the table's `name`, or its default."""
    if "name" in table:
        return table["name"]
    if section == "sampling":
        if "clients_per_round" in table:
            return "fixed"
        return "poisson" if table.keys() - {"dropout_rate", "straggler_rate"} else "all"
    if section == "data":
        return usual_name(table)
    return {"model": "linear", "strategy": DEFAULT_STRATEGY}.get(section)


def names_a_factory(section: str, name: Any) -> bool:
    """Tells whether a model is given as a function or a module, and not as a plugin."""
    if section != "model" or not (callable(name) or (isinstance(name, str) and ":" in name)):
        return False
    try:
        found = plugins.lookup("model", name, key="model.name") if isinstance(name, str) else name
    except InputError:
        return True
    return not (isinstance(found, type) and issubclass(found, plugins.interface("model")))


def settings_class(section: str, table: Mapping[str, Any]) -> type[Settings]:
    """Raises InputError if the table names a plugin that is not installed."""
    if section in FIXED:
        return FIXED[section]
    name = plugin_name(section, table)
    if names_a_factory(section, name):
        return Settings
    return plugins.find(PLUGIN_KINDS[section], name, key=f"{section}.name")
