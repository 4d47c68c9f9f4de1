"""Which of Flower's own strategies an experiment may name, and why the others cannot work."""

from typing import Any

from flwr.serverapp import strategy as stock

from fedpriv.errors import InputError
from fedpriv.settings import plugins

_OWN_LOOP = "To run it as it is, with no guarantee from us, use fedpriv.simulate."
_TREES = f"combines XGBoost's trees, and an experiment trains a PyTorch module. {_OWN_LOOP}"
_REASONS = {
    "QFedAvg": "weighs each update by its client's training loss, which would leave the client "
    f"without noise. {_OWN_LOOP}",
    "FedXgbBagging": _TREES,
    "FedXgbCyclic": _TREES,
    **{
        name: "draws noise from NumPy's global generator and adds it after the inner strategy, "
        'where no ledger sees it. Name the inner strategy, such as "flower-fedavg", and set '
        'privacy.mode = "central".'
        for name in stock.__all__
        if name.startswith("DifferentialPrivacy")
    },
}


def stock_entry_point(given: Any) -> str | None:
    """Takes a class or its name. Returns None if it is not a strategy of Flower's kind.

    Raises InputError for one that is, but that cannot run in an experiment.
    """
    kind = _stock_class(given) if isinstance(given, str) else given
    if not isinstance(kind, type) or issubclass(kind, plugins.interface("strategy")):
        return None
    name = kind.__name__
    if hasattr(kind, "configure_fit"):
        raise InputError(
            f"The strategy {name} has Flower's legacy interface. Name one from "
            f'flwr.serverapp.strategy, such as "flower-fedavg". {_OWN_LOOP}'
        )
    if not issubclass(kind, stock.Strategy):
        return None
    if getattr(stock, name, None) is not kind or kind is stock.Strategy:
        raise InputError(
            f"The strategy {name} is not one of Flower's own, so what it reads of the updates and "
            "what it keeps are unknown. Make it a subclass of fedpriv.plugins.Strategy, which "
            f"declares both. {_OWN_LOOP}"
        )
    if name in _REASONS:
        raise InputError(f"Flower's strategy {name} cannot be used: it {_REASONS[name]}")
    return f"flower-{name.lower()}"


def _stock_class(name: str) -> Any:
    for known in stock.__all__:
        if name in (known, f"flower-{known.lower()}"):
            return getattr(stock, known)
    return None
