"""The same experiment with other defences, for controls and sweeps."""

from dataclasses import replace

from fedpriv.experiment.schema import Experiment
from fedpriv.guard.settings import GuardSettings, Rule
from fedpriv.privacy.planning import plan_privacy
from fedpriv.privacy.protocol import Protocol
from fedpriv.privacy.settings import PrivacySettings


def undefended(experiment: Experiment, *, keeps_clip: bool) -> Experiment:
    """Returns it with no noise and nothing hidden, or the very object if it is so already."""
    plan, privacy = experiment.plan, experiment.privacy
    # A table's rows are always clipped.
    keeps_clip = keeps_clip or plan.protocol.rows is not None
    is_bare = privacy.mode == "none" and not (plan.hides_updates or plan.encoder)
    if is_bare and (keeps_clip or not plan.clip_norm):
        return experiment
    bare = PrivacySettings(
        mode="none",
        unit=privacy.unit if keeps_clip else "client",
        randomizer=privacy.randomizer,
        randomizer_options=privacy.randomizer_options,
        clip_norm=plan.clip_norm if keeps_clip else None,
    )
    protocol = replace(
        plan.protocol,
        records=plan.protocol.records if keeps_clip else None,
        rows=plan.protocol.rows and replace(plan.protocol.rows, layout="plain"),
    )
    return _under(experiment, bare, protocol)


def with_noise(experiment: Experiment, multiplier: float, observer: str) -> Experiment:
    """Returns it with this noise, in a mode whose noise comes before what the observer sees.

    Raises InputError if there is no such mode for it.
    """
    privacy, plan = experiment.privacy, experiment.plan
    noise: dict[str, object] = {
        "epsilon": None,
        "client_budget": None,
        "noise_multiplier": multiplier,
    }
    if privacy.mode == "none" or not (observer == "public" or plan.terms.holds_against_server):
        mode = "distributed" if plan.hides_updates else "local"
        noise |= {"mode": "central" if observer == "public" else mode}
        noise |= {"adjacency": None, "clipping": "fixed", "min_cohort": None}
        if plan.protocol.correlation:
            noise |= {"server_noise": None, "max_participations": None}
    return _under(experiment, privacy.model_copy(update=noise), plan.protocol)


def _under(experiment: Experiment, privacy: PrivacySettings, protocol: Protocol) -> Experiment:
    plan = plan_privacy(privacy, protocol)
    guard = experiment.guard and _same_length(experiment)
    return replace(experiment, privacy=plan.resolve(privacy), plan=plan, guard=guard)


def _same_length(experiment: Experiment) -> GuardSettings:
    """The user's rules may not fit other defences. A copy plays as many rounds as they allowed."""
    last = experiment.rulebook.last_round()
    stop = Rule(id="as-the-run", metric="round", op=">", threshold=last, on="next", action="STOP")
    skips = experiment.guard.abort_after_skips if experiment.guard else None
    return GuardSettings(abort_after_skips=skips, rules=[stop])
