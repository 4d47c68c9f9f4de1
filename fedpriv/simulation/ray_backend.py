"""The backend that answers chunks of clients on a pool of Ray workers."""

from collections.abc import Iterator, Sequence
from functools import partial

from flwr.clientapp import ClientApp

from fedpriv.engine.client import BatchedClientApp
from fedpriv.errors import RunError
from fedpriv.models.network import single_thread
from fedpriv.simulation.transport import Chunk, ChunkResult, answer_chunk
from fedpriv.simulation.worker_pool import Pickled, SharingPickler, WorkerError, WorkerPool

# Ray puts a smaller array into the call itself, which is quicker than its store.
_WORTH_STORING_BYTES = 50_000


class RayBackend:
    """Sends the app to the pool's workers once, and then each chunk to one of them."""

    name = "ray"

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._app: ClientApp | None = None
        self._apps, self._chunks = SharingPickler(), SharingPickler()

    def load(self, app: ClientApp) -> None:
        """Gives the workers `app`. Those of a node share its data, read-only, in Ray's store."""
        if app is self._app:
            return
        try:
            self._pool.start()
            # An attack's reference runs have other apps, and mostly the same data.
            data = [app.half.site.data.inputs] if isinstance(app, BatchedClientApp) else []
            self._pool.load(self._apps.dump(partial(_answer, app), data))
            # A fault must show while `auto` can still stay in one process.
            self._pool.warm_up()
        except Exception as error:
            raise _not_set_up(error, "") from error
        self._app = app

    def answer(self, app: ClientApp, chunks: Sequence[Chunk]) -> Iterator[ChunkResult]:
        self.load(app)
        tasks = ((self._chunks.dump(chunk, _models(chunk)),) for chunk in chunks)
        try:
            yield from self._pool.map(tasks, len(chunks))
        except WorkerError as error:
            if error.raised:
                where = f" on the node {error.node.ip}" if error.node else ""
                raise _not_set_up(error, where) from error
            raise RunError(
                f"A Ray worker failed, and so did those that replaced it: {error}\nIf it ran out "
                "of memory, lower engine.workers, and go on with --resume."
            ) from error

    def close(self) -> None:
        self._app, self._apps, self._chunks = None, SharingPickler(), SharingPickler()
        self._pool.close()


def _answer(app: ClientApp, chunk: Pickled) -> ChunkResult:
    with single_thread():
        return answer_chunk(app, chunk.load())


def _models(chunk: Chunk) -> list[bytes]:
    """Returns the large arrays of the first message. The round's others mostly hold them too."""
    records = chunk.messages[0].content.array_records.values()
    arrays = (array.data for record in records for array in record.values())
    return [data for data in arrays if len(data) > _WORTH_STORING_BYTES]


def _not_set_up(error: Exception, where: str) -> RunError:
    return RunError(
        f'Ray could not be set up{where}: {error}\nSet engine.backend to "local" to do without it.'
    )
