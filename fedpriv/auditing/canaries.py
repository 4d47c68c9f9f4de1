"""Clients whose update, or whose one record's gradient, is whatever their row of data says."""

import numpy as np
import torch
from torch import nn

from fedpriv.arrays import Floats, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.data.partitions import Partition
from fedpriv.engine.client_half import ClientHalf, Site, Turn
from fedpriv.experiment.tables import TrainingSettings
from fedpriv.models.network import Network
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.randomness import Randomness

# In clip norms. With a canary of one clip norm, a clip that was skipped would change nothing.
CANARY_NORM = 10.0
# With one row to a person, a clip of each row alone would not show.
_ROWS_OF_A_PERSON = 3


class CanaryHalf(ClientHalf):
    def table_rows(self, client: int) -> Indices:
        return np.array([client])

    def updates(self, turn: Turn) -> Floats:
        rows = self.site.data.inputs[turn.clients]
        if not turn.table_rows:
            return rows
        return rows.reshape(len(rows), -1, turn.update_size)[np.arange(len(rows)), turn.clients]


def canary_site(plan: PrivacyPlan, clients: int, width: int, randomness: Randomness) -> Site:
    """Returns clients with one row of zeros each, and a model of zeros with a block for each."""
    size = clients * width
    # With two classes, a record x of class 0 has the gradient (-x, x) / 2.
    shape = (2, size) if plan.protocol.records else (clients, width)
    layer = nn.utils.skip_init(nn.Linear, shape[1], shape[0], bias=False)
    layer.weight.data = torch.zeros(shape)
    data = Dataset(
        inputs=np.zeros((clients, size), dtype=np.float32),
        labels=np.zeros(clients, dtype=np.int64),
        train_count=clients,
        classes=2,
        sha256="",
        persons=np.arange(clients),
    )
    copies = _ROWS_OF_A_PERSON if plan.terms.unit == "person" else 1
    return Site(
        data=data,
        partition=Partition(np.arange(clients).repeat(copies), copies * np.arange(clients + 1)),
        network=Network(nn.Sequential(layer)),
        training=TrainingSettings(learning_rate=1.0, batch_size=1, steps=1),
        randomness=randomness,
    )
