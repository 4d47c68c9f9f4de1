"""What the guard remembers from round to round. It goes into the checkpoint."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from fedpriv.arrays import State

FORMAT = 1
_ROLLS = ("isolated", "retired")


@dataclass(frozen=True, kw_only=True)
class Ending:
    rule: str
    action: str
    round: int
    # What the rule saw, or why it could not be evaluated.
    detail: str


@dataclass
class Memory:
    """It names only clients that a rule has met, so it does not grow with the population."""

    strikes: dict[int, int] = field(default_factory=dict)
    isolated: set[int] = field(default_factory=set)
    retired: set[int] = field(default_factory=set)
    skips_in_a_row: int = 0
    # For each rule that has fired: its action, its first round, and in how many it did.
    fired: dict[str, dict[str, Any]] = field(default_factory=dict)
    ending: Ending | None = None

    def note(self, rule: str, action: str, round: int) -> None:
        first = {"action": action, "first_round": round, "last_round": None, "rounds": 0}
        record = self.fired.setdefault(rule, first)
        record["rounds"] += record["last_round"] != round
        record["last_round"] = round

    def as_state(self) -> State:
        """Returns nothing for a guard that has had nothing to do."""
        if self == Memory():
            return {}
        notes = {
            "format": FORMAT,
            "strikes": sorted(self.strikes.items()),
            "skips_in_a_row": self.skips_in_a_row,
            "fired": self.fired,
            "ending": self.ending and asdict(self.ending),
        }
        rolls = {name: np.array(sorted(getattr(self, name)), dtype=np.int64) for name in _ROLLS}
        return rolls | {"notes": np.frombuffer(json.dumps(notes).encode(), dtype=np.uint8)}

    @classmethod
    def of(cls, state: State) -> "Memory":
        if not state:
            return cls()
        notes = json.loads(state["notes"].tobytes())
        isolated, retired = (set(state[name].tolist()) for name in _ROLLS)
        return cls(
            strikes=dict(notes["strikes"]),
            isolated=isolated,
            retired=retired,
            skips_in_a_row=notes["skips_in_a_row"],
            fired=notes["fired"],
            ending=notes["ending"] and Ending(**notes["ending"]),
        )
