"""Loads what a run needs. Whatever is wrong with the input shows here, before any file is made."""

from collections.abc import Callable

import numpy as np

from fedpriv.engine.assembly import client_policy
from fedpriv.engine.backend_choice import choose_backend
from fedpriv.engine.chunks import Backend
from fedpriv.engine.client_half import Site
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment
from fedpriv.lab.laboratory import check_attacks, whole_federations
from fedpriv.models.building import build_network, without_head
from fedpriv.privacy.warnings import plan_warnings
from fedpriv.runs.objective import loss_for
from fedpriv.runs.update_memory import require_room

_NOTABLE_ROUNDING = 0.02


def prepare_site(experiment: Experiment) -> Site:
    population, model = experiment.population, experiment.model
    network = build_network(
        model.plugin,
        model.name,
        input_shape=population.data.input_shape,
        classes=population.data.classes,
        randomness=population.randomness,
    ).with_loss(loss_for(experiment))
    shares = experiment.client_half.shares
    if experiment.task != "ratings" and experiment.is_personal and shares != "nothing":
        body = without_head(network, model.name, population.data.input_shape)
        if shares == "body" and not body.size:
            raise InputError(
                f'model.name = "{model.name}" is a head alone, so clients would share nothing. '
                'Set it to a model with a hidden layer, such as "mlp".'
            )
        network = body if shares == "body" else network
    if experiment.privacy.unit != "client" and (layers := network.batch_norm_layers()):
        raise InputError(
            f"The model's layer {layers[0]} mixes the records of a batch, so none can be clipped "
            f'alone, as privacy.unit = "{experiment.privacy.unit}" needs. Replace it with '
            "GroupNorm or LayerNorm, or freeze it if it is pretrained."
        )
    site = Site(
        data=population.data,
        partition=population.partition,
        network=network,
        training=experiment.training,
        randomness=population.named_randomness,
        device=experiment.engine.device,
    )
    experiment.client_half.check(site)
    client_policy(experiment, site, run_id="")
    check_attacks(experiment)
    return site


def backend_for(experiment: Experiment, site: Site, warn: Callable[[str], None]) -> Backend:
    require_room(experiment, site, warn)
    return choose_backend(
        experiment.engine,
        exchanges=(1 + whole_federations(experiment)) * experiment.plan.exchanges,
        data_bytes=site.data.inputs.nbytes,
        model_bytes=4 * site.network.size,
        warn=warn,
        code=experiment.code.values(),
    )


def setting_warnings(experiment: Experiment, site: Site) -> list[str]:
    """Returns a sentence for each setting that is sound but likely to disappoint."""
    warnings = [
        *plan_warnings(experiment.plan),
        *site.data.warnings,
        *site.network.warnings(),
        *experiment.warnings,
    ]
    words, size = experiment.plan.words, client_policy(experiment, site, run_id="").update_size
    if words and (share := words.rounding_share(size)) > _NOTABLE_ROUNDING:
        warnings.append(
            f"Values of {words.value_bits} bits are coarse for an update of {size:,} numbers: "
            f"rounding takes {share:.0%} of the clip norm. Raise {words.key}, or {words.remedy}."
        )
    if experiment.training.learning_rate == 0:
        warnings.append("training.learning_rate = 0 makes every update zero, so nothing is learnt.")
    held_out = len(experiment.population.held_out_clients)
    if empty := int(np.sum(site.partition.sizes == 0)) - held_out:
        remedy = "Fewer data.clients, or a more even partition, would avoid that."
        if site.data.client_names:
            remedy = "More rows for each client would avoid that."
        if experiment.task == "ratings":
            remedy = "Take them out of the file, or raise strategy.server_learning_rate."
        warnings.append(
            f"{empty:,} of the {len(site.partition):,} clients got no rows to train on, and send "
            f"zero updates. {remedy}"
        )
    return warnings
