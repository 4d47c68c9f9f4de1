"""The transport on which some clients are malicious. It sits below the server's own checks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Message

from fedpriv.arrays import Flags, Floats, Indices, Octets, Words
from fedpriv.engine import wire
from fedpriv.engine.client_half import Site
from fedpriv.engine.wire import updates_in
from fedpriv.privacy.encoder import encoded
from fedpriv.robustness import Poisoner, Scene
from fedpriv.simulation.transport import SimulatedTransport, in_order


def with_poisoned_labels(site: Site, poisoner: Poisoner) -> Site:
    labels, rows = site.data.labels.copy(), _own_rows(site, poisoner)
    labels[rows] = poisoner.labels(labels[rows], site.data.classes)
    return replace(site, data=replace(site.data, labels=labels))


class PoisonedTransport(SimulatedTransport):
    """Lets every client reply, and then lets the poisoner replace its clients' replies."""

    def __init__(
        self,
        poisoner: Poisoner,
        site: Site,
        rule: Callable[[Floats], Floats],
        *simulated: Any,
        **options: Any,
    ) -> None:
        super().__init__(*simulated, **options)
        self.sums_in_chunks = False
        self._poisoner = poisoner
        self._site = site
        self._rule = rule
        self._policy = self.app.policy
        self._encoding = self._policy.encoding
        self._rows = _own_rows(site, poisoner)
        self._nodes = set(map(wire.node_of, poisoner.ids(len(site.partition))))

    def deliver(self, messages: list[Message]) -> Iterator[list[Message]]:
        yield self._forged(messages, in_order(super().deliver(messages)))

    def _forged(self, messages: list[Message], replies: list[Message]) -> list[Message]:
        uploads = list(filter(wire.has_vector, replies))
        malicious = np.array([reply.metadata.src_node_id in self._nodes for reply in uploads])
        reads = self._poisoner.reads_honest_replies
        if not malicious.any() or (reads and malicious.all()):
            return replies
        encoder, size = self._policy.encoder, self._policy.update_size
        rows = np.stack([updates_in(reply, encoder, size) for reply in uploads])
        if self._encoding:
            rows = self._encoding.decode(rows.view(self._encoding.word)).astype(np.float32)
        asked = next(message for message in messages if message.metadata.dst_node_id in self._nodes)
        scene = Scene(
            size=rows.shape[1],
            attackers=int(malicious.sum()),
            honest=rows[~malicious] if reads else rows[:0],
            rule=partial(self._aggregate, rows, malicious) if reads else _no_rule,
            clean_descent=partial(self._clean_descent, wire.vector_of(asked), rows.shape[1]),
        )
        if (forged := self._poisoner.forge(scene)) is not None:
            for position in np.flatnonzero(malicious):
                uploads[position].content[wire.ARRAYS] = wire.pack(self._as_sent(forged))
        return replies

    def _clean_descent(self, weights: Floats, size: int) -> Floats:
        """A strategy may have its clients send more after the model's change."""
        data = self._site.data
        change = self._site.supervised.descent(weights, data, self._rows)
        return np.pad(change, (0, size - change.size))

    def _as_sent(self, forged: Floats) -> Floats | Words | Octets:
        """Behind secure aggregation nobody checks a value, and any word will do."""
        if encoder := self._policy.encoder:
            stream = self._site.randomness.public("poisoners' encoder")
            return encoded(encoder, forged.astype(np.float32), stream)
        if self._encoding is None:
            return forged.astype(np.float32)
        steps = np.nan_to_num(forged / np.float64(self._encoding.step))
        return self._encoding.wrap(np.clip(steps, -(2.0**62), 2.0**62).round().astype(np.int64))

    def _aggregate(self, rows: Floats, malicious: Flags, forged: Floats) -> Floats:
        rows[malicious] = forged
        return self._rule(rows)


def _no_rule(forged: Floats) -> Floats:
    raise ValueError("The rule's result depends on the honest replies: set reads_honest_replies.")


def _own_rows(site: Site, poisoner: Poisoner) -> Indices:
    held = (site.partition.rows_of(client) for client in poisoner.ids(len(site.partition)))
    return np.concatenate([site.partition.rows[:0], *held])
