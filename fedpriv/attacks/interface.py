"""The attack interface. An attack guesses from a view; only its scorer gets the truth."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from numpy.typing import NDArray
from pydantic import Field
from torch import nn

from fedpriv.arrays import Doubles
from fedpriv.attacks.findings import Finding
from fedpriv.attacks.games import Arena, Play, Rules, Trap
from fedpriv.attacks.truths import MessageTruth, Truth
from fedpriv.attacks.views import (
    Background,
    FinalModelView,
    MessageView,
    MessageViewName,
    Unit,
    Watch,
)
from fedpriv.settings.base import Count, Positive, Settings

Sweep = Annotated[list[Positive], Field(max_length=30)]


class NotApplicableError(Exception):
    """The run has nothing that the attack could be tried on. The message says why."""


class Attack(Settings):
    """A plugin whose fields are the options of one `[[attacks]]` table. Subclass a kind below."""

    noise_sweep: Sweep | None = None
    """Noise multipliers at which to repeat the attack, in copies of the run. Where the run's noise
    comes after the view, they use `local` noise, or `distributed` under a hidden sum."""

    @abstractmethod
    def view_name(self) -> str:
        """Returns a key of `views.OBSERVERS`."""

    @abstractmethod
    def description(self) -> str:
        """Returns what the attacker does, in a sentence or two for a reader of the report."""

    def secret_unit(self) -> Unit:
        """A guarantee for records gives no ceiling on a secret about a whole client."""
        return "client"

    def is_active(self) -> bool:
        """Tells whether the server departs from the protocol, and sends a model of its own."""
        return False


class ModelAttack(Attack):
    """Asks of each candidate whether the final model was trained on it."""

    def view_name(self) -> str:
        return "final_model"

    def reference_runs(self) -> int:
        """Returns how many references its view must hold. They come in pairs."""
        return 0

    @abstractmethod
    def guess(self, view: FinalModelView) -> Doubles:
        """Returns a score for each candidate. A high one means member."""

    @abstractmethod
    def score(self, guesses: Doubles, truth: Truth) -> Finding: ...


class MessageAttack(Attack):
    """Reads what was sent during training."""

    # Set by an attack that has a property planted in half of the clients of a copy of the run.
    plants: ClassVar[bool] = False

    view: MessageViewName = "client_update"
    """What the attacker sees."""
    first_round: Count = 1
    """The attack takes each client's first message from this round on, for at most ten rounds."""
    clients: Annotated[int, Field(ge=1, le=10**5)] = 32
    """How many clients to attack."""

    def view_name(self) -> str:
        return self.view

    def watch(self) -> Watch:
        return Watch(view=self.view, first_round=self.first_round, clients=self.clients)

    def undefended(self) -> Self:
        """Returns the attack for the control, in which nothing hides a client's update."""
        if self.view == "all_models":
            return self
        return self.model_copy(update={"view": "client_update"})

    def check(self, background: Background) -> None:
        """Raises NotApplicableError if it cannot work on this model or this kind of data."""

    def trap(self, background: Background) -> nn.Module:
        """Returns the model that an active server sends instead of the run's."""
        raise NotImplementedError

    def plant(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """Returns one client's inputs with the property."""
        raise NotImplementedError

    def shadow_clients(self) -> int:
        return 0

    @abstractmethod
    def guess(self, view: MessageView) -> Any:
        """Returns whatever its own `score` takes."""

    @abstractmethod
    def score(self, guesses: Any, truth: MessageTruth) -> Finding: ...


class GameAttack(Attack):
    """Sends a copy of a client a model that is built around a record, and asks if it holds it."""

    def view_name(self) -> Literal["client_update", "randomized_records"]:
        return "client_update"

    def secret_unit(self) -> Unit:
        return "record"

    def is_active(self) -> bool:
        return True

    def undefended(self) -> Self:
        """Returns the attack for the control, in which the client randomizes nothing."""
        return self

    def epsilon_variants(self) -> list[Self]:
        """Returns the attack against the same input randomizer at other epsilons."""
        return []

    @abstractmethod
    def rules(self) -> Rules: ...

    @abstractmethod
    def trap(self, arena: Arena) -> Trap: ...

    @abstractmethod
    def score(self, play: Play, truth: Truth) -> Finding: ...
