"""A run's checkpoints: their files, writing them, and bringing a run back to its newest one.

A checkpoint holds the server's arrays and how far the run had come, and names a file with the
clients' state. It is written last and in one step. The ledger, the metrics and the views may be
ahead of it, and never behind.
"""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors import numpy as safetensors_numpy

from fedpriv.arrays import Floats, Octets, State
from fedpriv.attacks.harness.recorder import Recorder, Transcript
from fedpriv.attacks.harness.target_run import Recorded, read_views, views_bytes
from fedpriv.attacks.interface import Watch
from fedpriv.engine.client_half import Site
from fedpriv.engine.server import Callback, Server
from fedpriv.engine.state import Extent, StateStore
from fedpriv.engine.transport import Traffic
from fedpriv.errors import InputError
from fedpriv.ledger.entries import ReplayDiffersError
from fedpriv.runs import folder as files
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.manifest import require_same_start, start_of
from fedpriv.runs.metrics import MetricsLog
from fedpriv.watcher import Watcher

FORMAT = 2
_PROGRESS = "progress"
# A checkpoint costs as much as a small round, so a run does not write one in every round.
_SECONDS_BETWEEN_CHECKPOINTS = 30.0
# A secure round cannot be played again, so a stop loses the budget of those since the checkpoint.
_SECURE_SECONDS_AT_RISK = 1.0
_SECURE_SHARE_AT_RISK = 0.05


class UnusableCheckpointError(Exception):
    """The run cannot go on from the checkpoint. The message says why, as a clause."""


class ClientsPlace(NamedTuple):
    """The file of the clients' state, by the round in which it was begun, and how much counts."""

    round: int
    size: int
    crc32: int


@dataclass(frozen=True, kw_only=True)
class Progress:
    """It holds no time and nothing about the backend, so one seed gives one checkpoint."""

    # A digest of the seed, the division of the rows and the first model.
    start: str
    ledger_place: tuple[int, str]
    traffic: dict[str, int]
    rounds_skipped: int
    sums_lost: int
    standing: list[tuple[int, int, float]]
    warnings: list[str]
    # The watches whose recordings had reached their limit on size.
    cut_watches: list[dict[str, Any]]
    clients: ClientsPlace | None

    def as_state(self) -> State:
        text = json.dumps({"format": FORMAT, **vars(self)})
        return {_PROGRESS: np.frombuffer(text.encode(), dtype=np.uint8)}


def read_checkpoint(path: Path) -> tuple[State, Progress]:
    with _reading(path):
        # From bytes, because Windows cannot replace a file that is mapped.
        state = safetensors_numpy.load(path.read_bytes())
        return state, _progress_in(state.pop(_PROGRESS))


def read_progress(path: Path) -> Progress:
    with _reading(path), safe_open(path, "numpy") as file:
        return _progress_in(file.get_tensor(_PROGRESS))


def _progress_in(text: Octets) -> Progress:
    stored = json.loads(text.tobytes())
    if (version := stored.pop("format")) != FORMAT:
        raise ValueError(f"it has format {version}, and this fedpriv reads format {FORMAT}")
    clients = stored.pop("clients")
    return Progress(**stored, clients=clients and ClientsPlace(*clients))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UnusableCheckpointError(f"{path} cannot be read ({error!r})") from error


class ClientLog:
    """Chooses the file beside the checkpoint that the clients' state is saved in."""

    def __init__(self, checkpoint: Path, states: StateStore, *, appends: bool) -> None:
        """`appends` is for frequent checkpoints, which must cost no more than their cohorts.

        Without it the file follows from the state alone, so one seed gives one file.
        """
        self._checkpoint = checkpoint
        self._states = states
        self._appends = appends
        self._place: ClientsPlace | None = None
        self._first_size = 0
        self._has_leftovers = True

    def write(self, round: int) -> ClientsPlace | None:
        """Returns what the next checkpoint must name, or None if no client has anything to keep."""
        place, self._place, after = self._place, None, None
        # Beginning anew at twice the size keeps the file small, at a constant cost for each entry.
        if self._appends and place and place.size < 2 * self._first_size:
            round, after = place.round, Extent(place.size, place.crc32)
        if extent := self._states.save(self._path(round), after=after):
            self._place = ClientsPlace(round, *extent)
            if not after:
                self._first_size, self._has_leftovers = extent.size, True
        return self._place

    def drop_unused(self) -> None:
        """Removes the files that the checkpoint on the disk does not name."""
        if not self._has_leftovers:
            return
        self._has_leftovers = False
        if found := list(self._checkpoint.parent.glob(f"{files.CLIENTS.format('*')}*")):
            place = read_progress(self._checkpoint).clients
            for path in found:
                if place is None or path != self._path(place.round):
                    path.unlink()

    def read(self, place: ClientsPlace | None) -> None:
        """Fills the store. If it raises UnusableCheckpointError, it has changed nothing."""
        if place:
            with _reading(path := self._path(place.round)):
                self._states.load(path, Extent(place.size, place.crc32))

    def _path(self, round: int) -> Path:
        return self._checkpoint.with_name(files.CLIENTS.format(round))


class Checkpointer(Callback):
    """`saved` is called after each checkpoint."""

    def __init__(
        self,
        folder: RunFolder,
        site: Site,
        server: Server,
        log: MetricsLog,
        recorder: Recorder,
        saved: Callable[[], None],
    ) -> None:
        self._folder, self._server, self._ledger = folder, server, server.ledger
        self._log, self._recorder, self._saved = log, recorder, saved
        self._start = start_of(site)
        self._is_secure = site.randomness.secure
        self._sightings_stored = -1
        self._next_save = self._next_round = -math.inf
        self._clients = ClientLog(
            folder.path / files.CHECKPOINT, server.transport.states, appends=self._is_secure
        )

    def before_round(self, server: Server) -> None:
        if (now := time.perf_counter()) < self._next_save and server.round < self._next_round:
            return
        self.save()
        took = time.perf_counter() - now
        # Saving much client state is slow, and must stay a small share of the time.
        seconds, rounds = _SECONDS_BETWEEN_CHECKPOINTS * max(1, took), math.inf
        if self._is_secure:
            seconds, rounds = min(seconds, _SECURE_SECONDS_AT_RISK), self._rounds_at_risk()
        self._next_save, self._next_round = now + took + seconds, server.round + rounds

    def _rounds_at_risk(self) -> int:
        """Returns how many secure rounds may follow this checkpoint before the next."""
        server = self._server
        # All rounds need the private start. Sites can finish only the round after a checkpoint.
        if server.round < 0 or server.transport.repeats_replies:
            return 1
        return math.floor(_SECURE_SHARE_AT_RISK * server.plan.facts.rounds)

    def save(self) -> None:
        """Call it between rounds."""
        server, transcripts = self._server, self._recorder.transcripts
        sightings = sum(len(transcript.sightings) for transcript in transcripts.values())
        if sightings != self._sightings_stored:
            self._folder.write_views(views_bytes(Recorded(transcripts), self._ledger.run_id, 0))
            self._sightings_stored = sightings
        self._ledger.sync()
        self._folder.sync_metrics()
        progress = Progress(
            start=self._start,
            ledger_place=self._ledger.place,
            traffic=asdict(server.transport.traffic),
            rounds_skipped=server.rounds_skipped,
            sums_lost=server.sums_lost,
            standing=self._log.rule_weights.snapshot(),
            warnings=self._log.raised,
            cut_watches=[asdict(watch) for watch in transcripts if transcripts[watch].is_cut],
            clients=self._clients.write(max(server.round, 0)),
        )
        self._folder.write_checkpoint(server.own_state() | progress.as_state())
        self._clients.drop_unused()
        self._saved()

    def replay(self, watcher: Watcher) -> None:
        """Brings a seeded run to the end of its ledger, as if it had not stopped.

        It changes no file. Raises ReplayDiffersError, after which this run must be thrown away.
        """
        try:
            self._restore(may_forget=False)
        except UnusableCheckpointError as reason:
            if self._ledger.is_ahead:
                logging.getLogger("fedpriv").warning(
                    "The run is played again from its start, because %s.", reason
                )
        if self._ledger.is_ahead:
            watcher.stage_began("Playing again", self._server.plan.facts.rounds)
        self._log.listeners = [watcher.round_ended]
        self._server.run(self._recorder, self._log, until=lambda: not self._ledger.is_ahead)
        if self._ledger.is_ahead:
            raise ReplayDiffersError

    def last_weights(self, watcher: Watcher) -> Iterator[Floats]:
        """Yields what may be an ended run's model, the cheapest first. It changes no file."""
        with suppress(UnusableCheckpointError):
            yield read_checkpoint(self._folder.path / files.CHECKPOINT)[0]["weights"]
        if not self._is_secure:
            with suppress(ReplayDiffersError):
                self.replay(watcher)
                yield self._server.weights

    def pass_over_sent_rounds(self) -> None:
        """Goes on from the checkpoint, and gives up each later round that the ledger holds.

        A second try would be a second release, and the budget has one for each round. Only clients
        that repeat their replies can finish one. It changes no file, and raises InputError if the
        run cannot go on.
        """
        try:
            self._restore(may_forget=True)
        except UnusableCheckpointError as reason:
            if self._ledger.has_a_round_ahead:
                obstacle, anew = "secure noise cannot be played again", "a new run"
                if not self._is_secure:
                    obstacle = "played again it does not give what its ledger holds"
                    anew = "a new run with another seed"
                raise InputError(
                    f"The run in {self._folder.path} cannot resume: {reason}, and {obstacle}. Put "
                    f"that right, or start {anew}, whose epsilon adds to what this one's ledger "
                    "shows."
                ) from reason
        server = self._server
        settled = server.last_settled
        self._ledger.skip()
        last = self._ledger.last_round - server.take_up_open_round()
        if settled < 0 <= last:
            self._log.warn(
                "The run's private start was lost when it stopped. It stays charged and cannot be "
                "repeated, so the run went on from the first weights, and may learn much less."
            )
        server.give_up_rounds(last)
        if server.last_settled >= (first := max(settled + 1, 1)):
            self._log.warn(self._loss_of(first, server.last_settled))

    def _loss_of(self, first: int, last: int) -> str:
        if self._is_secure and first == last:
            return (
                f"Round {last} was under way when the run stopped. A secure round is never sent "
                "twice, so it stays charged, and taught the model nothing."
            )
        if self._is_secure:
            return (
                f"Rounds {first} to {last} came after the last checkpoint when the run stopped. A "
                "secure round is never sent twice, so they stay charged, and taught the model "
                "nothing."
            )
        lost = f"Round {last} stays" if first == last else f"Rounds {first} to {last} stay"
        return (
            "Played again, the run did not give what its ledger holds, as happens with another "
            "version of fedpriv, of its packages or of the machine. No noise may meet two "
            f"different updates, so it went on from its checkpoint. {lost} charged, and taught "
            "the model nothing."
        )

    def _restore(self, *, may_forget: bool) -> None:
        """`may_forget` lets a strategy go on without the state that no checkpoint holds."""
        server, path = self._server, self._folder.path
        state, progress = read_checkpoint(path / files.CHECKPOINT)
        require_same_start(path, progress.start, self._start)
        if not self._ledger.reaches(*progress.ledger_place):
            raise InputError(
                f"{path / files.LEDGER} lacks entries that the run had made, so it would show too "
                "little privacy as spent. Restore the ledger that belongs to this checkpoint."
            )
        rounds = int(state["round"])
        forgets = rounds and not server.strategy.state_is_complete
        if forgets and not may_forget:
            raise UnusableCheckpointError("the strategy keeps state that no checkpoint holds")
        metrics, transcripts = self._metrics(rounds), self._transcripts(rounds)
        self._clients.read(progress.clients)

        self._ledger.skip(progress.ledger_place[0])
        server.restore(state)
        server.transport.traffic = Traffic(**progress.traffic)
        server.rounds_skipped = progress.rounds_skipped
        server.sums_lost = progress.sums_lost
        self._log.lines += metrics
        self._log.rule_weights.restore(progress.standing)
        self._log.warn(*progress.warnings)
        if forgets:
            self._log.warn(
                f"The strategy keeps state that no checkpoint holds, and lost it when the run "
                f"stopped after round {rounds}. Keep it in the strategy's `state` to avoid that."
            )
        self._recorder.restore(rounds, transcripts, [Watch(**cut) for cut in progress.cut_watches])

    def _metrics(self, rounds: int) -> list[dict[str, Any]]:
        path = self._folder.path / files.METRICS
        try:
            metrics = files.read_metrics(path, rounds)
        except (OSError, ValueError) as error:
            raise UnusableCheckpointError(f"{path} cannot be read ({error!r})") from error
        if len(metrics) < rounds:
            raise UnusableCheckpointError(f"{path} lacks some of the first {rounds} rounds")
        return metrics

    def _transcripts(self, rounds: int) -> dict[Watch, Transcript]:
        path = self._folder.path / files.VIEWS
        begun = {w for w in self._recorder.transcripts if w.first_round <= rounds}
        try:
            stored = read_views(path, self._ledger.run_id).transcripts if begun else {}
        except InputError:
            stored = {}
        if not begun <= stored.keys():
            raise UnusableCheckpointError(f"{path} lacks the messages that its attacks now read")
        return stored
