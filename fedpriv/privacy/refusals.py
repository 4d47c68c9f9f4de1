"""The combinations of settings that no sound analysis covers, each with its reason and its fix."""

from fedpriv.errors import InputError
from fedpriv.privacy.protocol import Protocol
from fedpriv.privacy.settings import SECURE_SUM_KEYS, PrivacySettings


def refuse_unsound(privacy: PrivacySettings, protocol: Protocol) -> None:
    if privacy.unit != "client":
        _refuse_unsound_records(privacy, protocol)
    if privacy.encoder:
        _refuse_unsound_encoders(privacy, protocol)
    if protocol.correlation:
        _refuse_unsound_server_noise(privacy, protocol)
    if protocol.rows:
        _refuse_unsound_rows(privacy, protocol)
    elif privacy.sums_securely:
        _refuse_unsound_secure_sums(privacy, protocol)
    if privacy.masks == "simulated" and privacy.is_secure:
        raise InputError(
            'privacy.masks = "simulated" has no pairwise secrets, so it cannot be secure. '
            'Set it to "pairwise", or for a simulation set privacy.randomness to "seeded".'
        )
    if privacy.mode != "none":
        _refuse_unsound_selection(privacy, protocol)
        _refuse_unsound_mechanisms(privacy, protocol)
    if privacy.mode == "correlated":
        _refuse_unsound_masks(privacy, protocol)


def _refuse_unsound_mechanisms(privacy: PrivacySettings, protocol: Protocol) -> None:
    trusts_server = privacy.mode == "central" and not protocol.splits_central_noise
    if protocol.reads_each_update and trusts_server:
        raise InputError(
            'privacy.mode = "central" adds noise that is sized for a mean, but this strategy reads '
            "each update, as a robust rule does, so one client can move its result much further. "
            'Set privacy.mode to "local" or "correlated", or strategy.rule to "mean".'
        )
    hidden = privacy.sums_securely or protocol.rows is not None
    if privacy.clipping == "adaptive" and (hidden or not trusts_server):
        raise InputError(
            'privacy.clipping = "adaptive" makes each client send a bit without noise, which '
            'needs a trusted server that adds the updates up in the clear. Set it to "fixed".'
        )
    for setting, applies in (
        ('privacy.clipping = "adaptive"', privacy.clipping == "adaptive"),
        (f'privacy.mode = "{privacy.mode}"', privacy.mode == "correlated"),
        ("A sum that is hidden from the server", hidden),
    ):
        if applies and protocol.law != "gaussian":
            raise InputError(
                f"{setting} is analysed for Gaussian noise only. Change it, or set "
                'privacy.randomizer to "gaussian".'
            )


def _refuse_unsound_selection(privacy: PrivacySettings, protocol: Protocol) -> None:
    selects = protocol.law == "gumbel"
    if selects and not protocol.picks_one:
        raise InputError(
            f'privacy.randomizer = "{privacy.randomizer}" releases only which sum is largest, and '
            'this strategy needs the sums. Set it to "gaussian".'
        )
    if protocol.picks_one and not (selects and privacy.mode == "central"):
        raise InputError(
            "This strategy picks one candidate by the exponential mechanism, which needs a trusted "
            'server. Set privacy.mode to "central" and privacy.randomizer to "exponential".'
        )


def _refuse_unsound_secure_sums(privacy: PrivacySettings, protocol: Protocol) -> None:
    asked = "privacy.secure_aggregation"
    if privacy.mode == "distributed":
        asked = 'privacy.mode = "distributed"'
        if privacy.secure_aggregation is False:
            raise InputError(
                f"{asked} needs secure aggregation: alone, a client's share of the noise hides "
                'little. Remove privacy.secure_aggregation = false, or set the mode to "local".'
            )
    if protocol.reads_each_update:
        raise InputError(
            f"{asked} shows the server only the sum, but this strategy reads each update, as a "
            'robust rule or a model for each client does. Set strategy.rule to "mean" and turn '
            'off any personalising option, or use "local" noise without secure aggregation.'
        )
    if privacy.mode == "correlated":
        raise InputError(
            f'{asked} does not go with privacy.mode = "correlated", whose masks exist so that the '
            'server may read each update. Set the mode to "distributed".'
        )
    if privacy.mode == "none" and privacy.clip_norm is None:
        raise InputError(
            f"{asked} adds whole numbers, whose range follows from the clip norm. Without one the "
            "sum could overflow. Set privacy.clip_norm."
        )
    if privacy.unit != "client" and privacy.mode in ("none", "local"):
        raise InputError(
            f'{asked} needs a bound on the whole update, which privacy.unit = "{privacy.unit}" '
            'gives only for one step a round. Set privacy.mode to "distributed", or remove it.'
        )


def _refuse_unsound_rows(privacy: PrivacySettings, protocol: Protocol) -> None:
    if privacy.mode in ("local", "correlated"):
        raise InputError(
            f'privacy.mode = "{privacy.mode}" would put noise on the rows that a client sends, '
            'and which rows those are would still show. Set it to "distributed", where the servers '
            'add noise to every row, or to "central".'
        )
    layout = protocol.rows and protocol.rows.layout
    if (layout == "plain" and privacy.mode == "distributed") or (
        layout == "ideal" and privacy.is_secure
    ):
        raise InputError(
            f'strategy.layout = "{layout}" shows each update to the server, so it cannot be secure '
            'against it. Set it to "bucketed".'
        )
    for key in ("secure_aggregation", *SECURE_SUM_KEYS):
        if getattr(privacy, key) != type(privacy).model_fields[key].default:
            raise InputError(
                f"privacy.{key} belongs to secure aggregation with one server, and this strategy "
                "has a protocol of its own. Remove it."
            )


def _refuse_unsound_masks(privacy: PrivacySettings, protocol: Protocol) -> None:
    protocol.require_honest_majority(protocol.malicious)
    if privacy.noise_multiplier == 0:
        raise InputError(
            'privacy.noise_multiplier = 0 leaves no independent noise under "correlated": the '
            "masks cancel, and the sum has no noise at all. Set it above 0, or set privacy.epsilon."
        )
    if (privacy.colluding or 0) > protocol.malicious:
        raise InputError(
            f"privacy.colluding = {privacy.colluding} is more than the {protocol.malicious} "
            "malicious clients. Lower it, or raise strategy.malicious."
        )


def _refuse_unsound_records(privacy: PrivacySettings, protocol: Protocol) -> None:
    unit = f'privacy.unit = "{privacy.unit}"'
    if protocol.records is None:
        raise InputError(
            f"{unit} needs a strategy whose clients can run DP-SGD, and this "
            'one\'s cannot. Set it to "client".'
        )
    found = protocol.records.clients_per_person
    if found > (privacy.clients_per_person or found):
        raise InputError(
            f"privacy.clients_per_person = {privacy.clients_per_person}, but a person is found at "
            f"{found} clients, and would be charged for too few. Set it to at least {found}."
        )
    refusals = {
        'privacy.mode = "correlated"': privacy.mode == "correlated",
        'privacy.clipping = "adaptive"': privacy.clipping == "adaptive",
        f'privacy.randomizer = "{privacy.randomizer}"': protocol.law != "gaussian",
    }
    for setting in (setting for setting, applies in refusals.items() if applies):
        raise InputError(
            f"{unit} has no analysis with {setting}: DP-SGD needs each client's "
            'full Gaussian noise on every step. Change that setting, or set the unit to "client".'
        )
    schedule = protocol.records.schedule
    one_full_batch = schedule.epochs == 1 and max(protocol.records.sizes) <= schedule.batch_size
    if privacy.noise_is_on_the_sum and schedule.steps != 1 and not one_full_batch:
        given = f"steps = {schedule.steps}" if schedule.steps else f"epochs = {schedule.epochs}"
        raise InputError(
            f"training.{given} takes several local steps, but with {unit} {privacy.mode} noise "
            f"covers only one: a {privacy.unit} would shift every later step. Set "
            'training.steps to 1, or privacy.mode to "local".'
        )


def _refuse_unsound_encoders(privacy: PrivacySettings, protocol: Protocol) -> None:
    given = f'privacy.encoder = "{privacy.encoder}"'
    if privacy.sums_securely or protocol.rows:
        raise InputError(
            f"{given} needs a server that decodes each update, and here updates travel as whole "
            "numbers or rows that are only added up. Remove it; value_bits sets their width."
        )
    server_adds_noise = privacy.mode == "central" and not protocol.splits_central_noise
    if privacy.unit != "client" and server_adds_noise:
        raise InputError(
            f"{given} would come before the noise, and could let one {privacy.unit} move an "
            "update by more than the server can check. Remove it, or set privacy.mode to "
            '"local".'
        )


def _refuse_unsound_server_noise(privacy: PrivacySettings, protocol: Protocol) -> None:
    obstacles = {
        f'privacy.unit = "{privacy.unit}"': privacy.unit != "client",
        'privacy.clipping = "adaptive"': privacy.clipping == "adaptive",
        f'privacy.randomizer = "{privacy.randomizer}"': protocol.law != "gaussian",
        "a strategy whose clients add the central noise": protocol.splits_central_noise,
        "a strategy that has a private start": protocol.opening is not None,
    }
    for obstacle in (obstacle for obstacle, applies in obstacles.items() if applies):
        raise InputError(
            f'privacy.server_noise = "{privacy.server_noise}" has no analysis with {obstacle}: it '
            "needs the server to add Gaussian noise, at one clip norm, to a sum of whole clients. "
            'Change that, or set it to "independent".'
        )
