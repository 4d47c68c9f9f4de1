"""What a mode has done, and how the summary and the ledger record it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from fedpriv.forgetting import history
from fedpriv.forgetting.request import Mode, Request
from fedpriv.privacy.ledger import Ledger
from fedpriv.privacy.stored_ledger import leaf_hash

_STILL_THERE = (
    "Earlier models, checkpoints, views and reports still contain the client, as do the data's "
    "files. This folder holds none of those; delete them to finish."
)
_PRETRAINED = "Any pretrained weights of the model are taken never to have seen the client."
_CATALOGUE = "The list of items counts as public, so an item that this client alone rated stays."


@dataclass(frozen=True, kw_only=True)
class Outcome:
    request: Request
    mode: Mode
    guarantee: dict[str, Any] | None
    statements: list[str]
    # Why each cheaper mode did not apply.
    passed_over: dict[Mode, str] = field(default_factory=dict)

    def described(self) -> dict[str, Any]:
        """Returns the summary's `forgetting`."""
        origin = self.request.origin
        statements = [
            *self.statements,
            *(f'The mode "{mode}" did not apply: {why}.' for mode, why in self.passed_over.items()),
            *([_PRETRAINED] if ":" in origin.summary["model"]["name"] else []),
            *([_CATALOGUE] if "items" in (origin.run._preprocessing or {}) else []),
            _STILL_THERE,
        ]
        more = {"name": self.request.name, "passed_over": self.passed_over}
        return self._facts() | more | {"statements": statements}

    def enter(self, ledger: Ledger) -> None:
        """The entry follows `admit`. With the earlier charges in it, the folder stands alone."""
        earlier = list(map(asdict, self.request.origin.accounts))
        ledger.append(history.ENTRY, 0, self._facts() | {"earlier": earlier})

    def _facts(self) -> dict[str, Any]:
        origin = self.request.origin
        return {
            "format": history.FORMAT,
            "mode": self.mode,
            "client": self.request.client,
            "forgotten": self.request.forgotten,
            "certified": self.mode == "verified",
            "guarantee": self.guarantee
            and self.guarantee | {"simulated": origin.claims[0].simulated},
            "origin": {
                "run": origin.ledger.run_id,
                "last_entry": leaf_hash(origin.ending),
                "model_sha256": origin.model_sha256,
            },
        }
