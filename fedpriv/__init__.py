"""Simulate private federated learning: what privacy cost, and what it bought.

The names in `__all__`, here and in `fedpriv.strategies`, `fedpriv.plugins` and `fedpriv.flower`,
are the public interface, as docs/reference/api.md lists it. Every other submodule is internal.
"""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

from fedpriv.errors import InputError, RunError
from fedpriv.offline import switch_off_outside_calls

if TYPE_CHECKING:
    from fedpriv.attacks.audit.auditing import audit
    from fedpriv.flower.simulation import simulate
    from fedpriv.forgetting.forget import forget
    from fedpriv.privacy.budget import correlated_epsilon, epsilon
    from fedpriv.releases.releasing import release
    from fedpriv.runs.later_attacks import attack
    from fedpriv.runs.result import Run, load
    from fedpriv.runs.runner import run
    from fedpriv.runs.verification import verify
    from fedpriv.studies.comparing import compare

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "Run",
    "RunError",
    "__version__",
    "attack",
    "audit",
    "compare",
    "correlated_epsilon",
    "epsilon",
    "forget",
    "load",
    "release",
    "run",
    "simulate",
    "verify",
]

# Started in a checkout, Python finds this folder first, and only the installed copy
# holds the subpackages `strategies`, `clients` and `experiments`.
__path__ = extend_path(__path__, __name__)

switch_off_outside_calls()

# Imported on first use, because torch and SciPy take seconds to load.
_HOMES = {
    "attack": "fedpriv.runs.later_attacks",
    "audit": "fedpriv.attacks.audit.auditing",
    "compare": "fedpriv.studies.comparing",
    "correlated_epsilon": "fedpriv.privacy.budget",
    "epsilon": "fedpriv.privacy.budget",
    "forget": "fedpriv.forgetting.forget",
    "load": "fedpriv.runs.result",
    "release": "fedpriv.releases.releasing",
    "Run": "fedpriv.runs.result",
    "run": "fedpriv.runs.runner",
    "simulate": "fedpriv.flower.simulation",
    "verify": "fedpriv.runs.verification",
}


def __getattr__(name: str) -> Any:
    if name in ("flower", "plugins", "strategies"):
        return import_module(f"fedpriv.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
