"""The clauses for robust rules and poisoners, which are called here without a federation."""

import copy
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from fedpriv.arrays import Floats, State
from fedpriv.contract.candidate import Candidate, NotForItError, reloaded, require
from fedpriv.errors import InputError
from fedpriv.robustness import Rule, Scene, Verdict, verdict_fault

# Replies and malicious clients. A cohort may shrink to one, whatever was planned.
_COHORTS = ((11, 5), (11, 2), (11, 0), (4, 1), (3, 1), (2, 0), (1, 0))
_SIZE = 6


def rule_shapes(candidate: Candidate) -> None:
    for size in (_SIZE, 1):
        for updates, malicious in _cohorts(candidate, size):
            _verdict(candidate.make(), updates, malicious, {}, f"{len(updates)} updates")


def rule_extremes(candidate: Candidate) -> None:
    """The server has discarded what is not finite, but a poisoner may send the largest floats."""
    for updates, malicious in _cohorts(candidate, _SIZE):
        huge = updates.copy()
        huge[:malicious] = np.finfo(np.float32).max
        cases = {"huge": huge, "all zero": updates * 0, "all the same": updates * 0 + updates[0]}
        for words, case in cases.items():
            _verdict(candidate.make(), case, malicious, {}, f"updates that are {words}")


def rule_state(candidate: Candidate) -> None:
    rule, state = candidate.make(), State()
    for updates, malicious in _cohorts(candidate, _SIZE):
        stored = copy.deepcopy(reloaded(state))
        going_on = _verdict(rule, updates, malicious, state, "a cohort of another size")
        resumed = _verdict(candidate.make(), updates, malicious, stored, "a stored state")
        require(
            np.array_equal(going_on.update, resumed.update),
            "The same updates and state give another result. Keep what outlasts a round in "
            "`state`, and draw no random numbers.",
        )


def poisoner_shapes(candidate: Candidate) -> None:
    poisoner, generator = candidate.make(), np.random.default_rng(0)
    labels = np.asarray(poisoner.labels(np.arange(12) % 4, 4))
    require(
        labels.shape == (12,) and labels.dtype.kind in "iu" and set(labels) <= set(range(4)),
        "labels must return a class's number for each label.",
        "labels",
    )
    for count in (5, 1) if poisoner.reads_honest_replies else (0,):
        honest = generator.standard_normal((count, _SIZE), dtype=np.float32)
        scene = Scene(
            size=_SIZE,
            attackers=2,
            honest=honest,
            rule=lambda forged: forged,
            clean_descent=lambda: np.ones(_SIZE, dtype=np.float32),
        )
        forged = poisoner.forge(scene)
        require(
            forged is None or (isinstance(forged, np.ndarray) and forged.shape == (_SIZE,)),
            f"forge must return None or an array of shape {(_SIZE,)}, not {np.shape(forged)}.",
        )


def _cohorts(candidate: Candidate, size: int) -> Iterator[tuple[Floats, int]]:
    generator, served = np.random.default_rng(0), []
    for count, malicious in _COHORTS:
        with suppress(InputError):
            candidate.make().check(_COHORTS[0][0], malicious)
            served.append((count, malicious))
    if not served:
        raise NotForItError(f"it refuses cohorts of {_COHORTS[0][0]}")
    for count, malicious in served:
        yield generator.standard_normal((count, size), dtype=np.float32), malicious


def _verdict(rule: Rule, updates: Floats, malicious: int, state: State, case: str) -> Verdict:
    given = updates.copy()
    with np.errstate(all="ignore"):
        verdict = rule.aggregate(given, malicious, state)
    fault = verdict_fault(verdict, *updates.shape)
    require(fault is None, str(fault))
    require(np.array_equal(given, updates), "aggregate changes its updates. Work on a copy.")
    require(
        np.isfinite(verdict.update).all()
        and (verdict.weights is None or np.isfinite(verdict.weights).all()),
        f"The result is not finite for {case} (n = {len(updates)}, malicious = {malicious}). "
        "Compute in float64, and guard each division.",
    )
    return verdict
