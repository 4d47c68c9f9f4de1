"""Logs a study's cells to its trackers. It does so here, since a worker may be on another node."""

from fedpriv.experiment.checking import read_fixed
from fedpriv.studies.cells import Job, Outcome
from fedpriv.studies.reading import Study
from fedpriv.tracking.settings import TrackingSettings
from fedpriv.tracking.trackers import Trackers
from fedpriv.watcher import Warnings


class CellLogs:
    def __init__(self, study: Study) -> None:
        """Raises InputError if a tracker cannot be used."""
        self._study = study
        settings = read_fixed(TrackingSettings, "tracking", study.base.content)
        self._trackers = Trackers(settings, Warnings().tell)

    def add(self, label: str, job: Job, outcome: Outcome, *, tunes: bool) -> None:
        """Tuning is outside the guarantee. A name holds no seed, which may give the noise away."""
        trackers, seeds = self._trackers, self._study.settings.seeds
        if not trackers or "summary" not in outcome or (tunes and not trackers.sends_not_private):
            return
        names: tuple[str, ...]
        if tunes:
            names = ("not_private", "tuning", label)
        else:
            names = (label, f"repeat {seeds.index(job.content['seed']) + 1}")
        trackers.begin((self._study.title, *names), outcome["settings"], outcome["metrics"])
        trackers.end(outcome["summary"])
