"""Gives some clients a property, and makes the attacker's own examples of updates with it."""

from dataclasses import replace

import numpy as np
from flwr.app import Message

from fedpriv.arrays import Flags, Floats
from fedpriv.attacks.interface import MessageAttack, NotApplicableError
from fedpriv.attacks.views import Shadows, Sighting
from fedpriv.data.partitions import Partition
from fedpriv.engine import wire
from fedpriv.engine.client_half import Site, Turn
from fedpriv.lab.recorder import Recorder
from fedpriv.lab.subject import Subject

_SHADOWS_AT_ONCE = 32


def with_property(attack: MessageAttack, site: Site) -> tuple[Site, Flags]:
    """Returns the site with the property in a random half of the clients, and which they are."""
    planted = site.randomness.public("planted").permutation(len(site.partition)) % 2 == 0
    inputs = site.data.inputs.copy()
    for client in np.flatnonzero(planted).tolist():
        rows = site.partition.rows_of(client)
        inputs[rows] = attack.plant(inputs[rows])
    return replace(site, data=replace(site.data, inputs=inputs)), planted


def shadows_for(attack: MessageAttack, subject: Subject, recorder: Recorder) -> dict[int, Shadows]:
    """Shadows have a size limit of their own, which is that of the recorded views."""
    firsts = {s.round: s for s in reversed(recorder.transcripts[attack.watch()].sightings)}
    round_bytes = sum(seen.update.nbytes for seen in firsts.values())
    room = subject.experiment.evaluation.view_bytes // max(round_bytes, 1)
    count = min(attack.shadow_clients(), room)
    if count < min(attack.shadow_clients(), 4):
        raise NotApplicableError(
            "Its shadow updates are past evaluation.view_megabytes. Raise that."
        )
    blocks = np.split(np.arange(count), range(_SHADOWS_AT_ONCE, count, _SHADOWS_AT_ONCE))
    return {
        round: Shadows(
            updates=np.concatenate(
                [
                    _updates(attack, subject, seen, recorder.instructions[round], b.tolist())
                    for b in blocks
                ]
            ),
            planted=np.arange(count) % 2 == 0,
        )
        for round, seen in (firsts.items() if count else ())
    }


def _updates(
    attack: MessageAttack,
    subject: Subject,
    seen: Sighting,
    asked: Message,
    shadows: list[int],
) -> Floats:
    """Trains as a client of the usual size would, on test rows."""
    site, tests = subject.site, subject.site.data.test_rows
    size = int(np.median(site.partition.sizes[site.partition.sizes > 0]))
    generator = site.randomness.public("shadows", client=shadows[0]).numpy_generator()
    rows = [generator.choice(tests, size, replace=size > len(tests)) for _ in shadows]
    inputs = [
        site.data.inputs[own] if shadow % 2 else attack.plant(site.data.inputs[own])
        for shadow, own in zip(shadows, rows, strict=True)
    ]
    total, clients = size * len(shadows), list(range(len(shadows)))
    labels = site.data.labels[np.concatenate(rows)]
    data = replace(site.data, inputs=np.concatenate(inputs), labels=labels, train_count=total)
    partition = Partition(np.arange(total), np.arange(0, total + 1, size))
    half = subject.experiment.client_half(replace(site, data=data, partition=partition))
    turn = Turn(
        phase=subject.experiment.strategy.plugin.phases[-1],
        round=seen.round,
        update_size=seen.update.size,
        clients=clients,
        models=[wire.vector_of(asked)] * len(clients),
        table_rows=[],
        configs=[wire.config_of(asked)] * len(clients),
        states=[{} for _ in clients],
        guards=[],
        received=[wire.beside(asked)] * len(clients),
    )
    return np.asarray(half.updates(turn), dtype=np.float32)
