"""A client's side of secure aggregation, on Flower messages."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from flwr.app import RecordDict

from fedpriv.crypto import secure_sum
from fedpriv.crypto.neighbours import Graph
from fedpriv.crypto.sealing import RefusalError
from fedpriv.engine import wire
from fedpriv.engine.client_half import ClientHalf
from fedpriv.engine.seats import Seat
from fedpriv.engine.uplink import Query, Uplink, Upload, carrying
from fedpriv.privacy.hidden_sums import SecureSum
from fedpriv.privacy.policy import ClientPolicy

ADVERTISE, SHARE, CONFIRM, REVEAL = "advertise", "share", "confirm", "reveal"
SURVIVORS = "survivors"


class Cohort:
    """One sum's clients, as the server named them in a config."""

    def __init__(self, config: Mapping[str, Any], rules: SecureSum, run_id: str) -> None:
        self.config = config
        self.members = frozenset(config.get(wire.COHORT, ()))
        self.honest = rules.tolerance.honest_survivors(len(self.members))
        self._tolerance = rules.tolerance
        self._label = f"{run_id} {config.get(wire.ROUND)} {config.get(wire.PHASE)}"

    @cached_property
    def graph(self) -> Graph:
        return Graph(sorted(self.members), self._label, self._tolerance)


class SecureUplink(Uplink):
    """Sends whole numbers, under masks unless a simulation skips them."""

    def __init__(
        self, half: ClientHalf, policy: ClientPolicy, *, rules: SecureSum, run_id: str
    ) -> None:
        super().__init__(half, policy)
        self._rules = rules
        self._run_id = run_id
        self._newest = Cohort({}, rules, run_id)

    def queries(self) -> dict[str, Query]:
        steps = {
            ADVERTISE: self._advertise,
            SHARE: self._share,
            CONFIRM: self._confirm,
            REVEAL: self._reveal,
        }
        return {action: partial(self._each, step) for action, step in steps.items()}

    def admits(self, seat: Seat) -> bool:
        # A client uploads once in each phase, and so can sign only one list for each label.
        if seat.config.get(wire.PHASE) != wire.phase_of(seat.message):
            return False
        try:
            if self._rules.skips_masks:
                self._cohort(seat)
            else:
                self._member(seat).accept(wire.by_client(seat.message, secure_sum.BOX_BYTES))
        except (RefusalError, wire.MalformedError):
            return False
        return True

    def content(self, uploads: list[Upload]) -> RecordDict:
        vectors = []
        for upload in uploads:
            seat = upload.seat
            words = self.policy.in_round(seat.round).encode(
                upload.update,
                honest=self._cohort(seat).honest,
                client=seat.client,
                round=seat.round,
                phase=wire.phase_of(seat.message),
            )
            vectors.append(words if self._rules.skips_masks else self._member(seat).mask(words))
        return carrying(uploads, vectors)

    def _each(
        self, step: Callable[[Seat], Mapping[int, bytes]], seats: list[Seat]
    ) -> list[RecordDict | None]:
        replies: list[RecordDict | None] = []
        for seat in seats:
            try:
                replies.append(RecordDict({wire.PROTOCOL: wire.pack_by_client(step(seat))}))
            except (RefusalError, wire.MalformedError):
                replies.append(None)
        return replies

    def _advertise(self, seat: Seat) -> dict[int, bytes]:
        return {seat.client: self._member(seat).advertise()}

    def _share(self, seat: Seat) -> dict[int, bytes]:
        return self._member(seat).share(wire.by_client(seat.message, secure_sum.PUBLIC_BYTES))

    def _confirm(self, seat: Seat) -> dict[int, bytes]:
        survivors = wire.part(seat.message, SURVIVORS, np.int32, None)
        return {seat.client: self._member(seat).confirm(survivors.tolist())}

    def _reveal(self, seat: Seat) -> dict[int, bytes]:
        return self._member(seat).reveal(wire.by_client(seat.message, secure_sum.SIGNATURE_BYTES))

    def _member(self, seat: Seat) -> secure_sum.Member:
        return secure_sum.Member(seat.client, self._cohort(seat).graph, seat.secrets("secure sum"))

    def _cohort(self, seat: Seat) -> Cohort:
        # The messages of a chunk share one config, and a cohort can be long.
        if seat.config is not self._newest.config:
            self._newest = Cohort(seat.config, self._rules, self._run_id)
        members = self._newest.members
        if seat.client not in members or len(members) < self._rules.min_cohort:
            raise RefusalError("The cohort is too small, or this client is not in it.")
        return self._newest
