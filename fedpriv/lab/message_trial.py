"""Sets an attack on messages: the run's own, or those of a copy with a trap or a property."""

from dataclasses import replace

import numpy as np

from fedpriv.arrays import Flags, Indices
from fedpriv.attacks.findings import Finding
from fedpriv.attacks.interface import MessageAttack, NotApplicableError
from fedpriv.attacks.truths import MessageTruth, Source
from fedpriv.attacks.views import Background, MessageView, Shadows, Sighting
from fedpriv.engine.client_half import ClientHalf, Site
from fedpriv.engine.federation import Federation
from fedpriv.errors import InputError
from fedpriv.lab.planting import shadows_for, with_property
from fedpriv.lab.recorder import Transcript, why_hidden, work_of
from fedpriv.lab.subject import Subject
from fedpriv.models.network import Network
from fedpriv.privacy.ceilings import Ceiling

# An update is a difference of float32 weights, so a large step keeps more of the gradient's digits.
_TRAP_LEARNING_RATE = 1e3


def reads_the_run(attack: object) -> bool:
    """Tells whether an attack needs the messages of the run itself."""
    return isinstance(attack, MessageAttack) and not (attack.is_active() or attack.plants)


def background_of(subject: Subject) -> Background:
    site, tests = subject.site, subject.site.data.test_rows
    return Background(
        module=site.network.module(),
        inputs=site.data.inputs[tests],
        labels=site.data.labels[tests],
        classes=site.data.classes,
        is_classifier=subject.experiment.has_one_classifier,
        randomness=site.randomness.detached("attacker"),
    )


def try_on_messages(attack: MessageAttack, subject: Subject, ceiling: Ceiling | None) -> Finding:
    if not len(subject.site.data.test_rows):
        raise NotApplicableError("The data has no test rows, which the attacker needs as its own.")
    background, site, watch = background_of(subject), subject.site, attack.watch()
    attack.check(background)
    if reason := why_hidden(watch.view, subject.experiment.plan):
        raise NotApplicableError(reason)
    planted: Flags = np.zeros(len(site.partition), dtype=bool)
    shadows: dict[int, Shadows] = {}
    if attack.is_active():
        site, transcript = _trapped(attack, subject, background)
        background = replace(background, module=site.network.module())
    elif attack.plants:
        site, planted = with_property(attack, site)
        recorder = subject.record(site, [watch])
        transcript = recorder.transcripts[watch]
        shadows = shadows_for(attack, subject, recorder)
    else:
        transcript = subject.transcript(watch)
    if not transcript.sightings:
        limit = "One message is past evaluation.view_megabytes. Raise that."
        raise NotApplicableError(limit if transcript.is_cut else "No message came in those rounds.")
    # Copies, so that an attack cannot change what the next one sees.
    models = {id(seen.model): seen.model.copy() for seen in transcript.sightings}
    sightings = [
        replace(seen, model=models[id(seen.model)], update=seen.update.copy())
        for seen in transcript.sightings
    ]
    guesses = attack.guess(MessageView(background=background, sightings=sightings, shadows=shadows))
    half = subject.experiment.client_half(site)
    truth = MessageTruth(
        inputs=site.data.inputs,
        labels=site.data.labels,
        classes=site.data.classes,
        train_count=site.data.train_count,
        sources=[_source(seen, subject, half) for seen in transcript.sightings],
        planted=planted,
        ceiling=ceiling,
        is_public=subject.experiment.data.plugin.is_public,
    )
    found = attack.score(guesses, truth)
    details = {"cut_short": transcript.is_cut}
    if transcript is subject.copied.get(watch):
        details["on_a_copy"] = True
    return replace(found, details=found.details | details)


def _trapped(
    attack: MessageAttack, subject: Subject, background: Background
) -> tuple[Site, Transcript]:
    """The server sends its trap in every round, and asks for one step on one batch."""
    one_step = {"steps": 1, "epochs": None, "weight_decay": 0.0}
    if not subject.experiment.plan.protocol.records:
        one_step["learning_rate"] = _TRAP_LEARNING_RATE
    site = replace(
        subject.site,
        network=Network(attack.trap(background)),
        training=subject.site.training.model_copy(update=one_step),
    )

    def reset(federation: Federation) -> None:
        federation.weights = site.network.first_weights()

    try:
        return site, subject.record(site, [attack.watch()], reset).transcripts[attack.watch()]
    except InputError as error:
        raise NotApplicableError(f"Clients would refuse the server's model. {error}") from error


def _source(seen: Sighting, subject: Subject, half: ClientHalf) -> Source:
    site = half.site

    def rows_of(client: int) -> Indices:
        return work_of(subject.experiment, half, client, seen.round)[0]

    rows = list(map(rows_of, seen.clients))
    stream = site.randomness.public(
        "decoys", client=min(seen.clients, default=-1), round=seen.round
    )
    generator = stream.numpy_generator()
    absent = np.setdiff1d(np.flatnonzero(site.partition.sizes), seen.clients)
    if len(absent):
        drawn = generator.choice(absent, len(rows), replace=len(absent) < len(rows))
        decoys = list(map(rows_of, drawn.tolist()))
    else:
        decoys = [generator.choice(site.data.test_rows, len(own)) for own in rows]
    return Source(clients=seen.clients, rows=rows, decoys=decoys)
