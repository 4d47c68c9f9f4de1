"""What a run needs if it must hold all of a round's updates, and not only their sum."""

from collections.abc import Callable
from dataclasses import dataclass

from fedpriv.engine import memory, wire
from fedpriv.engine.client_half import Site
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment

_NOTABLE_BYTES = 100 * 10**6
# Beside the cohort's updates: the model, its message, sums, and the client that is in training.
_FURTHER_VECTORS = 12


@dataclass(frozen=True, kw_only=True)
class UpdateMemory:
    # The setting that asks for each update.
    reader: str
    clients: int
    numbers: int
    bytes: int

    def sentence(self) -> str:
        return (
            f"{self.reader} reads each update. With {self.clients:,} clients in a round and "
            f"{self.numbers:,} numbers from each, that takes about {self.bytes / 1e9:.2f} GB of "
            "memory."
        )


def update_memory(experiment: Experiment, site: Site) -> UpdateMemory | None:
    """Returns None where updates are summed as they come. It depends on no machine."""
    strategy, poisoning = experiment.strategy.plugin, experiment.poisoning
    clients = experiment.plan.protocol.large_cohort
    numbers = strategy.update_size(site.network.shapes(), wire.DEFAULT_PHASE)
    held, one_copy = strategy.bytes_held(clients, numbers), 4 * clients * numbers
    rule = strategy.table().get("rule", "mean")
    reader = f'strategy.name = "{experiment.strategy.name}"'
    if rule != "mean":
        reader = f'strategy.rule = "{rule}"'
    if poisoning and experiment.poisoners and poisoning.plugin.forges:
        reader = reader if held else f'poisoning.name = "{poisoning.name}"'
        # The replies and their stack; then the honest rows, and a copy to work on or the rule's.
        reads = poisoning.plugin.reads_honest_replies
        held = max(4 * one_copy, held + one_copy) if reads else max(2 * one_copy, held)
    if not held:
        return None
    total = held + 4 * numbers * _FURTHER_VECTORS
    return UpdateMemory(reader=reader, clients=clients, numbers=numbers, bytes=total)


def require_room(experiment: Experiment, site: Site, tell: Callable[[str], None]) -> None:
    """Tells a notable need, or raises InputError if it is more than the memory that is free."""
    need = update_memory(experiment, site)
    if need is None or need.bytes < _NOTABLE_BYTES:
        return
    if need.bytes > (free := memory.free_bytes()):
        raise InputError(
            f"{need.sentence()} Only {free / 1e9:.2f} GB are free. Sample fewer clients, train "
            "fewer parameters, or use the plain mean without a poisoner that forges updates: it "
            "holds only the sum."
        )
    tell(need.sentence())
