"""Writes a run's checkpoints, and brings a run back to its newest one.

The checkpoint is written last and in one step. The ledger, the metrics and the views may be ahead
of it, and never behind.
"""

import logging
from dataclasses import asdict
from typing import Any

from fedpriv.attacks.views import Watch
from fedpriv.engine.client_half import Site
from fedpriv.engine.simulation_grid import Traffic
from fedpriv.errors import InputError
from fedpriv.lab.recorder import Transcript
from fedpriv.lab.stored_views import read_views, views_bytes
from fedpriv.lab.subject import Kept
from fedpriv.privacy.events import OPENING_ROUND
from fedpriv.privacy.ledger import Ledger
from fedpriv.runs import folder as files
from fedpriv.runs.checkpoint import Progress, UnusableCheckpointError, read_checkpoint
from fedpriv.runs.client_log import ClientLog
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.sameness import require_same_start, start_of
from fedpriv.runs.training import Training

_log = logging.getLogger("fedpriv")


class Keeper:
    def __init__(self, folder: RunFolder, site: Site, training: Training, ledger: Ledger) -> None:
        self._folder, self._training, self._ledger = folder, training, ledger
        self._start = start_of(site)
        self._is_secure = site.randomness.secure
        self._sightings_stored = -1
        self._clients = ClientLog(
            folder.path / files.CHECKPOINT,
            training.federation.clients.states,
            appends=self._is_secure,
        )

    def save(self) -> None:
        """Call it between rounds."""
        training, transcripts = self._training, self._training.recorder.transcripts
        federation = training.federation
        sightings = sum(len(transcript.sightings) for transcript in transcripts.values())
        if sightings != self._sightings_stored:
            self._folder.write_views(views_bytes(Kept(transcripts), self._ledger.run_id, 0))
            self._sightings_stored = sightings
        self._ledger.sync()
        self._folder.sync_metrics()
        progress = Progress(
            start=self._start,
            ledger_place=self._ledger.place,
            traffic=asdict(federation.clients.traffic),
            rounds_skipped=federation.grid.rounds_skipped,
            sums_lost=federation.grid.sums_lost,
            standing=training.standing.snapshot(),
            warnings=training.raised,
            cut_watches=[asdict(watch) for watch in transcripts if transcripts[watch].is_cut],
            clients=self._clients.write(federation.round),
        )
        self._folder.write_checkpoint(federation.server_state() | progress.as_state())
        self._clients.drop_unused()

    def restore(self) -> None:
        """Raises InputError if the run cannot go on, and then has changed no file."""
        try:
            self._restore()
        except UnusableCheckpointError as reason:
            if self._ledger.is_ahead and self._is_secure:
                raise InputError(
                    f"The run in {self._folder.path} cannot resume: {reason}, and secure noise "
                    "cannot be played again. Put that right, or start a new run, whose epsilon "
                    "adds to what this one's ledger shows."
                ) from reason
            if self._ledger.is_ahead:
                _log.warning("The run is played again from its start, because %s.", reason)
            (self._folder.path / files.CHECKPOINT).unlink(missing_ok=True)
        self._ledger.drop_ending()
        if self._is_secure:
            self._give_up_sent_rounds()

    def _restore(self) -> None:
        training, federation, path = self._training, self._training.federation, self._folder.path
        state, progress = read_checkpoint(path / files.CHECKPOINT)
        require_same_start(path, progress.start, self._start)
        if not self._ledger.reaches(*progress.ledger_place):
            raise InputError(
                f"{path / files.LEDGER} lacks entries that the run had made, so it would show too "
                "little privacy as spent. Restore the ledger that belongs to this checkpoint."
            )
        rounds = int(state["round"])
        if rounds and not federation.strategy.state_is_complete:
            raise UnusableCheckpointError("the strategy keeps state that no checkpoint holds")
        metrics, transcripts = self._metrics(rounds), self._transcripts(rounds)
        self._clients.read(progress.clients)

        self._ledger.skip(progress.ledger_place[0])
        federation.restore(state)
        federation.clients.traffic = Traffic(**progress.traffic)
        federation.grid.rounds_skipped = progress.rounds_skipped
        federation.grid.sums_lost = progress.sums_lost
        training.metrics += metrics
        training.standing.restore(progress.standing)
        training.warn(*progress.warnings)
        training.recorder.restore(transcripts, [Watch(**cut) for cut in progress.cut_watches])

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
        begun = {w for w in self._training.recorder.transcripts if w.first_round <= rounds}
        try:
            stored = read_views(path, self._ledger.run_id).transcripts if begun else {}
        except InputError:
            stored = {}
        if not begun <= stored.keys():
            raise UnusableCheckpointError(f"{path} lacks the messages that its attacks now read")
        return stored

    def _give_up_sent_rounds(self) -> None:
        """A second try would be a second release, and the budget has one for each round."""
        self._ledger.skip()
        training, last = self._training, self._ledger.last_round
        if last >= OPENING_ROUND and training.federation.awaits_opening:
            training.warn(
                "The run stopped during its private start, which stays charged and cannot be "
                "repeated. It went on from the first weights, and may learn much less."
            )
        training.federation.give_up_rounds(last)
