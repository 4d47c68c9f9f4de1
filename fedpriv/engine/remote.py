"""Both ends of a federation whose clients are not simulated here, but are real Flower nodes."""

from fedpriv.engine.assembly import Parties, Transport, client_policy, server_rules, transport_for
from fedpriv.engine.client import BatchedClientApp
from fedpriv.engine.client_half import Site
from fedpriv.engine.federation import Federation
from fedpriv.engine.strategy import Strategy
from fedpriv.experiment.schema import Experiment
from fedpriv.ledger.entries import Ledger
from fedpriv.simulation.chunks import Backend, LocalBackend
from fedpriv.simulation.transport import ClientGrid


def node_app(experiment: Experiment, site: Site, run_id: str) -> tuple[BatchedClientApp, Transport]:
    """Returns the app of a node that is one client, and the way in which its updates travel."""
    policy = client_policy(experiment, site, run_id)
    transport = transport_for(experiment, site, run_id)
    return BatchedClientApp(experiment.client_half(site), policy, transport.uplink), transport


class RemoteFederation(Federation):
    def __init__(
        self, experiment: Experiment, site: Site, ledger: Ledger, nodes: ClientGrid
    ) -> None:
        self._nodes = nodes
        super().__init__(experiment, site, ledger, LocalBackend())

    def _parties(
        self, experiment: Experiment, site: Site, strategy: Strategy, backend: Backend
    ) -> Parties:
        # No message reaches this app. It tells the engine how the nodes' apps behave.
        app, transport = node_app(experiment, site, self._ledger.run_id)
        rules = server_rules(experiment, site, app.policy, self._ledger)
        return app, self._nodes, transport.grid(self._nodes, rules)
