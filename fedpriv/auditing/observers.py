"""The strongest observer that each mode's claim allows for, with all that its allies know."""

import math

import numpy as np
from flwr.app import Message

from fedpriv.arrays import Doubles
from fedpriv.crypto import sealing
from fedpriv.engine import flower, wire
from fedpriv.engine.assembly import row_table_of
from fedpriv.engine.client_half import Site
from fedpriv.engine.federation import Federation
from fedpriv.engine.helper_app import ServerTerms
from fedpriv.engine.masking import private_key_in
from fedpriv.engine.strategy import received_mean
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.masks import pairwise_mask
from fedpriv.privacy.plan import PrivacyPlan


def observer_words(plan: PrivacyPlan) -> str:
    if not plan.terms.holds_against_server:
        return "the public, which sees the noisy sum"
    if plan.terms.mode == "correlated":
        return f"the server, with the secrets of {plan.protocol.malicious} colluders"
    if plan.protocol.rows:
        return "one server, which knows its own noise"
    if plan.terms.mode == "distributed":
        return "the server, which knows the noise of every colluder and dropout allowed for"
    return "the server, which sees each message"


def readings(plan: PrivacyPlan) -> list[str]:
    """The best reading of correct masks leans on the mean, and would miss masks that are absent."""
    return ["", ", each upload alone"] if plan.terms.mode == "correlated" else [""]


class Observer:
    """Of the bench's clients, the first `honest` ones are those whose secrets it lacks."""

    def __init__(self, experiment: Experiment, site: Site, federation: Federation) -> None:
        self._plan, self._site, self._federation = experiment.plan, site, federation
        self._table = row_table_of(experiment, site)
        self._clients = self.honest = len(site.partition)
        if self._plan.terms.mode == "correlated":
            self.honest -= self._plan.protocol.malicious
        elif self._plan.terms.mode == "distributed" and self._plan.secure_sum:
            self.honest = self._plan.secure_sum.tolerance.honest_survivors(self._clients)
        self._uploads: dict[int, Message] = {}
        federation.grid.listener = self._hear

    def blocks(self, handed_over: list[Message]) -> list[Doubles]:
        """Returns each honest client's block in clip norms, as each of `readings` estimates it."""
        estimates = [self._estimates(handed_over) / (self._plan.clip_norm or 1)]
        if self._plan.terms.mode == "correlated":
            estimates.insert(0, self._by_least_squares(estimates[0]))
        return list(map(self._own_blocks, estimates))

    def _own_blocks(self, estimates: Doubles) -> Doubles:
        plan, own = self._plan, np.arange(self.honest)
        if plan.protocol.law == "gumbel":
            return np.where(estimates > 0, 1.0, -1.0)
        if plan.protocol.records:
            estimates = np.subtract(*np.hsplit(estimates, 2)) / math.sqrt(2)
        blocks = estimates.reshape(len(estimates), self._clients, -1)
        return blocks[own if len(blocks) > 1 else 0, own]

    def _hear(self, asked: Message, reply: Message) -> None:
        self._uploads[flower.sender_of(reply)] = reply

    def _estimates(self, handed_over: list[Message]) -> Doubles:
        """Returns a whole update for each honest client, or their one sum."""
        plan = self._plan
        if not plan.terms.holds_against_server or self._table:
            total = received_mean(handed_over).astype(np.float64) * plan.protocol.cohort_size
            return (total - self._own_noise())[None]
        uploads = np.stack([wire.vector_of(self._uploads[c]) for c in range(self.honest)])
        if encoding := self._federation.app.policy.encoding:
            decoded = encoding.decode(uploads.view(encoding.word))
            return decoded.sum(axis=0, keepdims=True) if plan.distributed_multiplier else decoded
        if plan.terms.mode == "correlated":
            return self._past_the_masks(uploads.astype(np.float64))
        return uploads.astype(np.float64)

    def _own_noise(self) -> Doubles | float:
        encoding = self._federation.app.policy.encoding
        if self._table is None or encoding is None:
            return 0.0
        randomness = self._site.randomness
        terms = ServerTerms(table=self._table, plan=self._plan, randomness=randomness, run_id="")
        nothing = np.zeros(self._table.model_size, dtype=np.uint32)
        return encoding.decode(terms.with_noise(nothing, server=0, round=self._federation.round))

    def _past_the_masks(self, uploads: Doubles) -> Doubles:
        """Takes off the masks that colluders share."""
        plan, masking = self._plan, self._federation.app.policy.masking
        assert masking is not None and plan.clip_norm is not None
        states = self._federation.clients.states
        keys = [private_key_in(states[flower.node_of(c)]) for c in range(self._clients)]
        label = masking.label(self._federation.round, wire.DEFAULT_PHASE)
        for client, upload in enumerate(uploads):
            theirs = {client: sealing.public_key(keys[client])}
            for colluder in range(self.honest, self._clients):
                mask = pairwise_mask(
                    colluder, keys[colluder], theirs, label=label, size=upload.size
                )
                upload += masking.multiplier * plan.clip_norm * mask
        return uploads

    def _by_least_squares(self, uploads: Doubles) -> Doubles:
        """The masks that are left cancel in the mean, which has the independent noise alone."""
        plan = self._plan
        gain = 1 + self.honest * (plan.correlated_multiplier / plan.noise_multiplier) ** 2
        mean = uploads.mean(axis=0)
        return (uploads + (gain - 1) * mean) / (1 + (gain - 1) / self.honest)
