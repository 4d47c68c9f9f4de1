"""A federation whose clients are not simulated here, but answer through a Grid that is given."""

from fedpriv.engine.assembly import Parties, client_policy, server_rules, transport_for
from fedpriv.engine.chunks import Backend, LocalBackend
from fedpriv.engine.client_app import BatchedClientApp
from fedpriv.engine.client_half import Site
from fedpriv.engine.federation import Federation
from fedpriv.engine.simulation_grid import ClientGrid
from fedpriv.engine.strategy import Strategy
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.ledger import Ledger


class RemoteFederation(Federation):
    def __init__(
        self, experiment: Experiment, site: Site, ledger: Ledger, nodes: ClientGrid
    ) -> None:
        self._nodes = nodes
        super().__init__(experiment, site, ledger, LocalBackend())

    def _parties(
        self, experiment: Experiment, site: Site, strategy: Strategy, backend: Backend
    ) -> Parties:
        ledger = self._ledger
        policy = client_policy(experiment, site, ledger.run_id)
        transport = transport_for(experiment, site, ledger.run_id)
        # No message reaches this app. It tells the engine how the nodes' apps behave.
        app = BatchedClientApp(experiment.client_half(site), policy, transport.uplink)
        rules = server_rules(experiment, site, policy, ledger)
        return app, self._nodes, transport.grid(self._nodes, rules)
