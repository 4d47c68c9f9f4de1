"""All that the author of a plugin needs. Each kind is a class to subclass; fields are options."""

from fedpriv.arrays import Doubles, Floats, Indices, State
from fedpriv.attacks.findings import Finding
from fedpriv.attacks.interface import Attack, MessageAttack, ModelAttack, NotApplicableError
from fedpriv.attacks.roc import auc_finding
from fedpriv.attacks.truths import MessageTruth, Truth
from fedpriv.attacks.views import FinalModelView, MessageView
from fedpriv.contract.suite import check
from fedpriv.data.dataset import Dataset, DataSource, digest_of
from fedpriv.data.pooled import PooledSource
from fedpriv.engine.client_half import ClientHalf, Turn
from fedpriv.engine.sgd_half import SgdHalf
from fedpriv.engine.step_strategy import StepStrategy
from fedpriv.engine.strategy import Strategy, received_mean, received_updates
from fedpriv.engine.wire import pack
from fedpriv.models.networks import Model
from fedpriv.privacy.encoder import Encoder
from fedpriv.privacy.randomizer import Randomizer
from fedpriv.privacy.samplers import Sampler
from fedpriv.privacy.server_noise import ServerNoise
from fedpriv.randomness import Randomness, Stream
from fedpriv.robustness.poisoner import Poisoner, Scene
from fedpriv.robustness.rule import Rule, Verdict
from fedpriv.settings.base import Count, Decay, NonNegative, Positive, Rate

__all__ = [
    "Attack",
    "ClientHalf",
    "Count",
    "DataSource",
    "Dataset",
    "Decay",
    "Doubles",
    "Encoder",
    "FinalModelView",
    "Finding",
    "Floats",
    "Indices",
    "MessageAttack",
    "MessageTruth",
    "MessageView",
    "Model",
    "ModelAttack",
    "NonNegative",
    "NotApplicableError",
    "Poisoner",
    "PooledSource",
    "Positive",
    "Randomizer",
    "Randomness",
    "Rate",
    "Rule",
    "Sampler",
    "Scene",
    "ServerNoise",
    "SgdHalf",
    "State",
    "StepStrategy",
    "Strategy",
    "Stream",
    "Truth",
    "Turn",
    "Verdict",
    "auc_finding",
    "check",
    "digest_of",
    "pack",
    "received_mean",
    "received_updates",
]
