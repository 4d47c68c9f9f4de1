"""Privacy for ordinary Flower apps: a mod, a strategy, and a whole experiment as two apps."""

from fedpriv.flower.apps import experiment_apps
from fedpriv.flower.mod import LocalDpMod
from fedpriv.flower.private_strategy import PrivateStrategy

__all__ = ["LocalDpMod", "PrivateStrategy", "experiment_apps"]
