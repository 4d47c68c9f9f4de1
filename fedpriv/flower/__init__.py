"""Privacy for ordinary Flower apps: a mod for the ClientApp, and a strategy for the ServerApp."""

from fedpriv.flower.mod import LocalDpMod
from fedpriv.flower.private_strategy import PrivateStrategy

__all__ = ["LocalDpMod", "PrivateStrategy"]
