"""What runs in a Ray worker: it holds some clients' rows and state, and adds up their chunks."""

from typing import Any

from flwr.clientapp import ClientApp
from numpy.typing import NDArray

from fedpriv.arrays import Indices
from fedpriv.engine import wire
from fedpriv.engine.state import Packed, StateStore
from fedpriv.models.network import single_thread
from fedpriv.simulation.clients import ChunkResult, Dropouts, SimulatedClients, Tally, answer_chunk
from fedpriv.simulation.pickling import Pickled
from fedpriv.simulation.thread_backend import ThreadBackend

# Rows and states travel in parcels of about this size, so that neither end holds them twice.
PARCEL_BYTES = 16 * 10**6


class Host:
    """The pool's function. Its calls are numbered, so that a worker that was replaced can tell."""

    def __init__(self, app: ClientApp, blank: list[NDArray[Any]]) -> None:
        """`blank` are the app's arrays whose rows will be sent later."""
        self._app, self._blank = app, blank
        self._calls = 0
        self._threads: ThreadBackend | None = None

    def __call__(self, number: int | None, method: str, *arguments: Any) -> tuple[Any] | None:
        """Returns the result in a tuple, or None if it has missed a call since number 0.

        A call without a number needs no earlier one.
        """
        if number is not None:
            if number not in (0, self._calls):
                return None
            self._calls = number + 1
        with single_thread():
            return (getattr(self, method)(*arguments),)

    def answer(self, chunk: Pickled) -> ChunkResult:
        return answer_chunk(self._app, chunk.load())

    def begin(
        self, nodes: int, dropouts: Dropouts | None, megabytes: float | None, threads: int
    ) -> None:
        """Forgets all state."""
        states = StateStore(megabytes)
        self._clients = SimulatedClients(self._app, nodes, wire.run_id(), dropouts, states)
        self._threads = self._threads or ThreadBackend(threads)

    def set_rows(self, rows: Indices, *values: NDArray[Any]) -> None:
        for array, own in zip(self._blank, values, strict=True):
            array[rows] = own

    def set_states(self, states: dict[int, Packed]) -> None:
        for client, state in states.items():
            self._clients.states[wire.node_of(client)] = state

    def pop_states(self, clients: list[int]) -> list[Packed | None]:
        """Gives up the states of as many of the first clients as fill a parcel."""
        states, parcel, size = self._clients.states, [], 0
        for node in map(wire.node_of, clients):
            if size >= PARCEL_BYTES:
                break
            parcel.append(state := states.packed(node))
            if state:
                size += state.size
                del states[node]
        return parcel

    def summed(self, order: Pickled, groups: list[list[int]], first: int) -> tuple[Tally, bool]:
        """Also tells whether it now holds any state."""
        assert self._threads
        tally = self._clients.summed(order.load(), groups, self._threads.answer, first)
        return tally, bool(self._clients.states)
