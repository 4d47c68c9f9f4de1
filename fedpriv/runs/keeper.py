"""Writes a run's checkpoints, and brings a run back to its newest one.

The checkpoint is written last and in one step. The ledger, the metrics and the views may be ahead
of it, and never behind.
"""

import logging
from dataclasses import asdict
from typing import Any

from fedpriv.attacks.harness.recorder import Transcript
from fedpriv.attacks.harness.target_run import Recorded, read_views, views_bytes
from fedpriv.attacks.interface import Watch
from fedpriv.engine.client_half import Site
from fedpriv.errors import InputError
from fedpriv.ledger.entries import Ledger
from fedpriv.privacy.events import OPENING_ROUND
from fedpriv.runs import folder as files
from fedpriv.runs.checkpoint import ClientLog, Progress, UnusableCheckpointError, read_checkpoint
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.resume_checks import require_same_start, start_of
from fedpriv.runs.training import Training
from fedpriv.simulation.transport import Traffic
from fedpriv.watcher import Watcher

_log = logging.getLogger("fedpriv")


class Checkpointer:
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
            self._folder.write_views(views_bytes(Recorded(transcripts), self._ledger.run_id, 0))
            self._sightings_stored = sightings
        self._ledger.sync()
        self._folder.sync_metrics()
        progress = Progress(
            start=self._start,
            ledger_place=self._ledger.place,
            traffic=asdict(federation.clients.traffic),
            rounds_skipped=federation.grid.rounds_skipped,
            sums_lost=federation.grid.sums_lost,
            standing=training.rule_weights.snapshot(),
            warnings=training.raised,
            cut_watches=[asdict(watch) for watch in transcripts if transcripts[watch].is_cut],
            clients=self._clients.write(federation.round),
        )
        self._folder.write_checkpoint(federation.server_state() | progress.as_state())
        self._clients.drop_unused()

    def replay(self, watcher: Watcher) -> None:
        """Brings a seeded run to the end of its ledger, as if it had not stopped.

        It changes no file. Raises ReplayDiffersError, after which this run must be thrown away.
        """
        try:
            self._restore(may_forget=False)
        except UnusableCheckpointError as reason:
            if self._ledger.is_ahead:
                _log.warning("The run is played again from its start, because %s.", reason)
        self._training.replay(watcher)

    def pass_over_sent_rounds(self) -> None:
        """Goes on from the checkpoint, and gives up each later round that the ledger holds.

        A second try would be a second release, and the budget has one for each round. It changes no
        file, and raises InputError if the run cannot go on.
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
        training, federation = self._training, self._training.federation
        settled = max(federation.round, federation.grid.last_lost)
        self._ledger.skip()
        if self._ledger.last_round >= OPENING_ROUND and federation.awaits_opening:
            training.warn(
                "The run's private start was lost when it stopped. It stays charged and cannot be "
                "repeated, so the run went on from the first weights, and may learn much less."
            )
        federation.give_up_rounds(self._ledger.last_round)
        if federation.grid.last_lost > settled:
            training.warn(self._loss_of(settled + 1, federation.grid.last_lost))

    def _loss_of(self, first: int, last: int) -> str:
        if self._is_secure:
            return (
                f"Round {last} was under way when the run stopped. A secure round is never sent "
                "twice, so it stays charged, and taught the model nothing."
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
        training, federation, path = self._training, self._training.federation, self._folder.path
        state, progress = read_checkpoint(path / files.CHECKPOINT)
        require_same_start(path, progress.start, self._start)
        if not self._ledger.reaches(*progress.ledger_place):
            raise InputError(
                f"{path / files.LEDGER} lacks entries that the run had made, so it would show too "
                "little privacy as spent. Restore the ledger that belongs to this checkpoint."
            )
        rounds = int(state["round"])
        forgets = rounds and not federation.strategy.state_is_complete
        if forgets and not may_forget:
            raise UnusableCheckpointError("the strategy keeps state that no checkpoint holds")
        metrics, transcripts = self._metrics(rounds), self._transcripts(rounds)
        self._clients.read(progress.clients)

        self._ledger.skip(progress.ledger_place[0])
        federation.restore(state)
        federation.clients.traffic = Traffic(**progress.traffic)
        federation.grid.rounds_skipped = progress.rounds_skipped
        federation.grid.sums_lost = progress.sums_lost
        training.metrics += metrics
        training.rule_weights.restore(progress.standing)
        training.warn(*progress.warnings)
        if forgets:
            training.warn(
                f"The strategy keeps state that no checkpoint holds, and lost it when the run "
                f"stopped after round {rounds}. Keep it in the strategy's `state` to avoid that."
            )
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
