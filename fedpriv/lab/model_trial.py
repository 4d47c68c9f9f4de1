"""Sets an attack on the final model: its candidates, and the references that it may compare."""

from dataclasses import replace

import numpy as np

from fedpriv.arrays import Flags, Floats
from fedpriv.attacks.findings import Finding
from fedpriv.attacks.interface import ModelAttack, NotApplicableError
from fedpriv.attacks.truths import Truth
from fedpriv.attacks.views import FinalModelView, Unit
from fedpriv.data.partitions import Partition
from fedpriv.lab.subject import Subject
from fedpriv.privacy.ceilings import Ceiling


def try_on_model(attack: ModelAttack, subject: Subject, ceiling: Ceiling | None) -> Finding:
    if not subject.experiment.has_one_classifier:
        raise NotApplicableError("The run has no one model that predicts labels for all clients.")
    if subject.site.data.repeated_tests:
        raise NotApplicableError("The test rows repeat training rows, so they are no non-members.")
    candidates = _Candidates(subject, attack.secret_unit())
    view = candidates.view(attack.reference_runs())
    return attack.score(attack.guess(view), Truth(is_member=candidates.is_member, ceiling=ceiling))


class _Candidates:
    """The members are the training rows or the clients, and the others are made of test rows."""

    def __init__(self, subject: Subject, unit: Unit) -> None:
        self._subject, self._unit, site = subject, unit, subject.site
        owners = np.arange(len(site.data.labels))
        if unit == "client":
            absent = subject.experiment.population.absent_clients()
            if absent is None:
                raise NotApplicableError("The test rows make no clients like those that trained.")
            owners[:] = -1
            owners[site.partition.rows] = site.partition.owners
            owners[absent.rows] = len(site.partition) + absent.owners
        # No attack gets this stream, so none can undo the order.
        stream = site.randomness.public("candidates")
        self._rows = (order := stream.permutation(len(owners)))[owners[order] >= 0]
        _, first, places = np.unique(owners[self._rows], return_index=True, return_inverse=True)
        numbers = stream.permutation(len(first))
        self._candidate_of_record = numbers[places]
        self.is_member = np.empty(len(first), dtype=bool)
        self.is_member[numbers] = self._rows[first] < site.data.train_count

    def view(self, references: int) -> FinalModelView:
        target = self._logits(self._subject.final_weights())
        halves = [self._half(number) for number in range(references)]
        trained = self._subject.kept.references.setdefault(self._unit, [])
        trained += [self._reference(n, halves[n]) for n in range(len(trained), references)]
        logits = np.array(list(map(self._logits, trained[:references])), dtype=np.float32)
        inside = np.array(halves, dtype=bool).reshape(references, len(self.is_member))
        return FinalModelView(
            logits=target,
            labels=self._subject.site.data.labels[self._rows],
            candidate_of_record=self._candidate_of_record,
            reference_logits=logits.reshape(references, *target.shape),
            in_reference=inside[:, self._candidate_of_record],
        )

    def _half(self, number: int) -> Flags:
        """Opposite halves put each candidate into exactly half of the references."""
        stream = self._subject.site.randomness.public(f"halves of {self._unit}s", round=number // 2)
        half = stream.permutation(len(self.is_member)) < len(self.is_member) // 2
        return ~half if number % 2 else half

    def _reference(self, number: int, chosen: Flags) -> Floats:
        subject, used = self._subject, chosen[self._candidate_of_record]
        randomness = subject.site.randomness.detached(f"reference {number}")
        population, rows = subject.experiment.population, self._rows[used]
        if self._unit == "record":
            partition = population.divide(rows, randomness)
        else:
            owners = np.unique(self._candidate_of_record[used], return_inverse=True)[1]
            partition = Partition.by_owner(rows, owners, population.clients)
        site = replace(subject.site, partition=partition, randomness=randomness)
        return subject.train(site, f"Reference model {number + 1} for {subject.label}")

    def _logits(self, weights: Floats) -> Floats:
        site = self._subject.site
        return site.network.logits(weights, site.data.inputs, self._rows)
