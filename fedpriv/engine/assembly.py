"""Puts together the parties of a federation, for the way in which its updates travel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from flwr.serverapp import Grid

from fedpriv.aggregation.pairwise import CorrelatedUplink
from fedpriv.aggregation.rows import RowTable, RowUplink, TwoServerUplink
from fedpriv.aggregation.secure import SecureGrid, SecureUplink
from fedpriv.aggregation.two_server import HelperApp, RowGrid, RowServerRules, TwoServerGrid
from fedpriv.engine import wire
from fedpriv.engine.client import BatchedClientApp
from fedpriv.engine.client_half import ClientHalf, Site
from fedpriv.engine.cohort_grid import CohortGrid, ServerRules
from fedpriv.engine.strategy import Strategy
from fedpriv.engine.summing_grid import SummingGrid
from fedpriv.engine.uplink import Uplink
from fedpriv.experiment.schema import Experiment
from fedpriv.ledger.entries import Ledger
from fedpriv.privacy.encoder import require_round_trip
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.policy import ClientPolicy, Masking
from fedpriv.simulation.chunks import Backend
from fedpriv.simulation.poisoning import PoisonedGrid, with_poisoned_labels
from fedpriv.simulation.transport import ClientGrid, Dropouts, SimulationGrid

Parties = tuple[BatchedClientApp, ClientGrid, CohortGrid]


@dataclass(frozen=True)
class Transport:
    """The two ends of one way to travel, and the second server if it has one."""

    grid: Callable[[Grid, ServerRules], CohortGrid]
    uplink: Callable[[ClientHalf, ClientPolicy], Uplink] = Uplink
    helper: HelperApp | None = None
    # Whether one message can speak for many clients.
    can_host: bool = False


def assemble(
    experiment: Experiment, site: Site, strategy: Strategy, ledger: Ledger, backend: Backend
) -> Parties:
    """Returns the clients' app, the Grid that hosts them, and the Grid that the strategy sees."""
    poisoner = experiment.poisoning and experiment.poisoning.plugin
    half = experiment.client_half(with_poisoned_labels(site, poisoner) if poisoner else site)
    policy = client_policy(experiment, site, ledger.run_id)
    transport = transport_for(experiment, site, ledger.run_id)
    sampler = experiment.sampling.plugin
    dropouts = Dropouts.of(sampler, site.randomness) if sampler.loses_updates else None
    hosts = half.shares_nodes and transport.can_host and not dropouts and not poisoner
    per_node = half.chunk_size if hosts else 1
    app = BatchedClientApp(half, policy, transport.uplink, per_node)
    nodes = math.ceil(len(site.partition) / per_node)
    clients = SimulationGrid(
        app,
        nodes,
        backend,
        helper=transport.helper,
        dropouts=dropouts,
        state_megabytes=experiment.engine.state_megabytes,
    )
    inner: Grid = clients
    # One that only changes labels needs no replies, so they can still be summed as they come.
    if poisoner and poisoner.forges:
        inner = PoisonedGrid(inner, poisoner, site, strategy.preview, policy)
    rules = server_rules(experiment, site, policy, ledger, per_node)
    grid = transport.grid(inner, rules)
    if isinstance(grid, SummingGrid):
        grid.lets_chunks_sum = not (dropouts or policy.encoder)
    return app, clients, grid


def server_rules(
    experiment: Experiment, site: Site, policy: ClientPolicy, ledger: Ledger, per_node: int = 1
) -> ServerRules:
    records = experiment.plan.facts.records
    persons = np.array(records.persons_at) if records and records.persons_at else None
    return ServerRules(
        plan=experiment.plan,
        rulebook=experiment.rulebook,
        sampler=experiment.sampling.plugin,
        randomizer=experiment.randomizer,
        randomness=site.randomness,
        ledger=ledger,
        sizes=site.partition.roll.sizes if persons is None else persons,
        pairwise_masks=bool(policy.masking and policy.masking.pairwise),
        phases=policy.phases,
        update_size=policy.update_size,
        opening_size=policy.opening.update_size if policy.opening else 0,
        clients_per_node=per_node,
        helper=math.ceil(len(site.partition) / per_node),
    )


def client_policy(experiment: Experiment, site: Site, run_id: str) -> ClientPolicy:
    """Raises InputError if the model's updates cannot be encoded."""
    strategy, shapes = experiment.strategy.plugin, site.task.shapes()

    def policy(
        plan: PrivacyPlan, phases: tuple[str, ...], size: int, opening: ClientPolicy | None
    ) -> ClientPolicy:
        masking, records = None, plan.facts.records
        if plan.guarantee.mode == "correlated":
            masking = Masking(
                multiplier=plan.correlated_multiplier,
                min_cohort=plan.guarantee.min_cohort or 1,
                pairwise=experiment.privacy.uses_pairwise_masks,
                run_id=run_id,
            )
        if encoder := experiment.plan.encoder:
            require_round_trip(encoder, size, experiment.privacy.encoder or "")
        return ClientPolicy(
            randomizer=experiment.randomizer,
            randomness=site.randomness,
            phases=phases,
            update_size=size,
            clip_norm=plan.clip_norm,
            noise_multiplier=plan.client_multiplier,
            exact_noise=plan.draws_exactly,
            max_participations=experiment.plan.guarantee.max_participations,
            server_sets_clip_norm=plan.adaptive is not None,
            allows_momentum=plan.allows_client_momentum,
            masking=masking,
            records=records.schedule if records and plan.clip_norm else None,
            encoding=plan.encoding(size),
            shared_multiplier=plan.distributed_multiplier if plan.secure_sum else 0.0,
            encoder=encoder,
            opening=opening,
        )

    plan, opening = experiment.plan, None
    if plan.opening:
        size = strategy.update_size(shapes, wire.OPENING_PHASE)
        opening = policy(plan.opening, (wire.OPENING_PHASE,), size, None)
    table = row_table_of(experiment, site)
    size = table.update_size if table else strategy.update_size(shapes, wire.DEFAULT_PHASE)
    return policy(plan, strategy.phases, size, opening)


def row_table_of(experiment: Experiment, site: Site) -> RowTable | None:
    rows = experiment.plan.facts.rows
    return RowTable.of(rows, site.task.shapes()) if rows else None


def transport_for(experiment: Experiment, site: Site, run_id: str) -> Transport:
    plan = experiment.plan
    if table := row_table_of(experiment, site):
        row_rules = RowServerRules(
            table=table, plan=plan, randomness=site.randomness, run_id=run_id
        )
        shared = table.exchange.has_two_servers
        return Transport(
            partial(TwoServerGrid if shared else RowGrid, row_rules=row_rules),
            partial(TwoServerUplink if shared else RowUplink, table=table, run_id=run_id),
            HelperApp(row_rules) if shared else None,
        )
    if rules := plan.secure_sum:
        secure = partial(SecureUplink, rules=rules, run_id=run_id)
        return Transport(SecureGrid, secure, can_host=rules.skips_masks)
    grid = CohortGrid if plan.facts.reads_each_update else SummingGrid
    if plan.guarantee.mode == "correlated":
        return Transport(grid, CorrelatedUplink)
    return Transport(grid, can_host=grid is SummingGrid)
