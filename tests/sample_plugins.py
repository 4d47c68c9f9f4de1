"""Plugins and models that the tests load by name, as they would anyone's."""

import os

import numpy as np
import torch
from flwr.app import ConfigRecord
from torch import nn

from fedpriv.attacks.findings import Finding
from fedpriv.attacks.interface import MessageAttack
from fedpriv.attacks.methods.membership import Membership
from fedpriv.clients.randomizers import Gaussian
from fedpriv.engine import wire
from fedpriv.engine.client_half import ClientHalf
from fedpriv.engine.strategy import received_updates
from fedpriv.strategies.fedavg import FedAvg


def first_axis(turn, size, lengths):
    updates = np.zeros((len(turn.clients), size), dtype=np.float32)
    updates[:, 0] = lengths
    return updates


class SpreadNorms(ClientHalf):
    """Norms from 0.5 to 1.5, evenly over the clients."""

    def updates(self, turn):
        lengths = np.linspace(0.5, 1.5, len(self.site.partition))[turn.clients]
        return first_axis(turn, self.site.network.size, lengths)


class Counting(ClientHalf):
    """Answers with the number of turns that it has had, on its own coordinate."""

    keeps_state = True

    def updates(self, turn):
        updates = np.zeros((len(turn.clients), self.site.network.size), dtype=np.float32)
        for update, client, state in zip(updates, turn.clients, turn.states, strict=True):
            state["turns"] = state.get("turns", np.array(0)) + 1
            update[client] = state["turns"]
        return updates


class SecretlyCounting(Counting):
    keeps_state = False


class OneNotFinite(ClientHalf):
    def updates(self, turn):
        updates = first_axis(turn, self.site.network.size, 0.1)
        for row, client in enumerate(turn.clients):
            if client == 2:
                updates[row, :2] = (np.nan if turn.round == 1 else np.inf, 1e6)
        return updates


class Raising(ClientHalf):
    def updates(self, turn):
        if turn.round >= 3:
            raise ZeroDivisionError("patient 17 has no rows")
        return first_axis(turn, self.site.network.size, 0.1)


class Interrupting(ClientHalf):
    def updates(self, turn):
        if turn.round == 3:
            raise KeyboardInterrupt
        return first_axis(turn, self.site.network.size, 0.1)


class Dying(ClientHalf):
    def updates(self, turn):
        os._exit(1)


class TwoExchanges(FedAvg):
    client = "counting"
    phases = ("probe", "train")

    def play_round(self, server_round, arrays, grid):
        grid.send_and_receive(
            self.instructions(server_round, arrays, ConfigRecord(), grid, "probe")
        )
        return super().play_round(server_round, arrays, grid)


class AsksTwice(FedAvg):
    def play_round(self, server_round, arrays, grid):
        super().play_round(server_round, arrays, grid)
        return super().play_round(server_round, arrays, grid)


class Median(FedAvg):
    def reads_each_update(self):
        return True

    def aggregate_train(self, server_round, replies):
        _, updates, _ = received_updates(replies)
        return wire.pack(self.sent + np.median(updates, axis=0)), None


class ByPosition(Membership):
    def guess(self, view):
        return np.arange(view.candidate_of_record.max() + 1.0)

    def reference_runs(self):
        return 0


class WatchingModels(MessageAttack):
    view: str = "all_models"

    def description(self):
        return "It counts the models."

    def guess(self, view):
        return len(view.sightings), sum(len(seen.clients) for seen in view.sightings)

    def score(self, guesses, truth):
        models, clients = guesses
        return Finding(
            metric="models",
            value=models,
            baseline=0,
            interval=(models, models),
            beats_baseline=True,
            details={"clients_seen": clients},
        )


class HalvedNoise(Gaussian):
    def unit_noise(self, size, stream):
        return stream.normal(size) / 2


class NoNoise(Gaussian):
    def unit_noise(self, size, stream):
        return np.zeros(size, dtype=np.float32)


class NoClip(Gaussian):
    def norm(self, update):
        return 0.0


class ClipsEachCoordinate(Gaussian):
    def norm(self, update):
        return float(np.abs(update).max())


class WithBatchNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(784, 10)
        self.norm = nn.BatchNorm1d(10)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, images):
        return self.norm(self.linear(images.view(len(images), -1))) * self.temperature


class WithNoise(nn.Linear):
    """It draws from torch's generator, so only the loop can train it."""

    def __init__(self, input_shape, classes):
        super().__init__(int(np.prod(input_shape)), classes)

    def forward(self, inputs):
        return super().forward(inputs.flatten(1) + 0.01 * self.training * torch.randn(1))


def with_dropout(input_shape, classes):
    inputs = int(np.prod(input_shape))
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(inputs, classes))


def tied_and_frozen():
    shared, frozen = nn.Linear(8, 8), nn.Linear(784, 8).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), frozen, shared, nn.Tanh(), shared, nn.Linear(8, 10))


def relu_cnn(activation=nn.ReLU):
    layers = []
    for channels, stride in ((1, 2), (12, 2), (12, 1)):
        layers += [nn.Conv2d(channels, 12, 5, stride, 2), activation()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(588, 10))


def sigmoid_cnn():
    module = relu_cnn(nn.Sigmoid)
    for parameter in module.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    return module


def three_classes():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 3))


def wrong_inputs():
    return nn.Linear(5, 10)


HALVES = {
    "spread-norms": SpreadNorms,
    "counting": Counting,
    "secretly-counting": SecretlyCounting,
    "one-not-finite": OneNotFinite,
    "raising": Raising,
    "interrupting": Interrupting,
    "dying": Dying,
}
# A strategy of the same name runs each half.
STRATEGIES = {
    **{name: type(name, (FedAvg,), {"client": name, "__module__": __name__}) for name in HALVES},
    "two-exchanges": TwoExchanges,
    "asks-twice": AsksTwice,
    "median": Median,
}
BY_KIND = {
    "client": HALVES,
    "strategy": STRATEGIES,
    "attack": {"by-position": ByPosition, "watching-models": WatchingModels},
    "randomizer": {
        "halved-noise": HalvedNoise,
        "no-noise": NoNoise,
        "no-clip": NoClip,
        "clips-each-coordinate": ClipsEachCoordinate,
    },
}
