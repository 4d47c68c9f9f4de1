"""What messages hold. A model or an update is one flat array, since Flower's cost is per array."""

import io
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message
from numpy.lib import format as npy
from numpy.typing import DTypeLike, NDArray

from fedpriv.arrays import Floats, Octets, State
from fedpriv.engine import flower

# Records
ARRAYS = "arrays"
CONFIG = "config"
METRICS = "metrics"
# Keys, shares and boxes
PROTOCOL = "protocol"
# Which of a node's clients a message is for, or from
HOSTED = "hosted"
# In an instruction, how a simulated chunk may add up its updates. In a reply, that it has.
SUMMED = "summed"
# Arrays that a strategy sends beside the model
BESIDE = "beside"
# Keys within them
FLAT = "flat"
ROUND = "server-round"
CLIP_NORM = "clip-norm"
ROWS = "num-examples"
FITTED = "fitted"
MOMENTUM = "momentum"
COHORT = "cohort"
PHASE = "phase"
CLIENTS = "clients"
PUBLIC_KEYS = "public-keys"
# In a strategy's metrics: the clients that its rule judged, and the weight that each got
JUDGED = "judged"
WEIGHTS = "weights"

DEFAULT_PHASE = "train"
OPENING_PHASE = "start"
_NUMPY = "numpy.ndarray"


class MalformedError(Exception):
    """Another party sent something other than what the protocol has at this step."""


def message_type(phase: str) -> str:
    return "train" if phase == DEFAULT_PHASE else f"train.{phase}"


def query_type(action: str) -> str:
    return f"query.{action}"


def is_query(message: Message) -> bool:
    return message.metadata.message_type.startswith("query")


def phase_of(message: Message) -> str:
    return message.metadata.message_type.rpartition(".")[2]


def pack(vector: NDArray[Any]) -> ArrayRecord:
    return pack_state({FLAT: vector})


def unpack(record: ArrayRecord) -> Floats:
    """Returns a read-only view of the record's vector."""
    return _view(record[FLAT])


def has_vector(message: Message) -> bool:
    return message.has_content() and ARRAYS in message.content


def vector_of(message: Message) -> Floats:
    record = message.content[ARRAYS]
    if not isinstance(record, ArrayRecord):
        raise ValueError(f'The record "{ARRAYS}" holds no arrays.')
    return unpack(record)


def beside(message: Message) -> State:
    """Returns read-only views of the arrays that came beside the model."""
    record = message.content.get(BESIDE)
    return {name: _view(a) for name, a in record.items()} if isinstance(record, ArrayRecord) else {}


def checked_vector(message: Message, dtype: DTypeLike, *shape: int) -> NDArray[Any] | None:
    """Returns another party's vector, or None if it is not of that type and shape."""
    try:
        return _checked(message, ARRAYS, FLAT, dtype, shape)
    except MalformedError:
        return None


def part(message: Message, name: str, dtype: DTypeLike, *shape: int | None) -> NDArray[Any]:
    """Returns an array of the protocol record, or raises MalformedError. None is any length."""
    return _checked(message, PROTOCOL, name, dtype, shape)


def octets(content: bytes) -> Octets:
    return np.frombuffer(content, dtype=np.uint8)


def pack_by_client(parts: Mapping[int, bytes]) -> ArrayRecord:
    """Packs parts of one length, each for or about one client."""
    clients = np.array(list(parts), dtype=np.int32)
    return pack_state({CLIENTS: clients, FLAT: octets(b"".join(parts.values()))})


def by_client(message: Message, length: int) -> dict[int, bytes]:
    clients = part(message, CLIENTS, np.int32, None).tolist()
    joined = part(message, FLAT, np.uint8, len(clients) * length).tobytes()
    return {c: joined[place * length : (place + 1) * length] for place, c in enumerate(clients)}


def config_of(message: Message, record: str = CONFIG) -> Mapping[str, Any]:
    found = message.content.get(record)
    return found if isinstance(found, ConfigRecord) else {}


def hosted_in(message: Message) -> list[int]:
    clients = config_of(message, HOSTED).get(CLIENTS)
    return [c for c in clients if isinstance(c, int)] if isinstance(clients, list) else []


def update_count(reply: Message) -> int:
    if not has_vector(reply):
        return 0
    return len(hosted_in(reply)) if HOSTED in reply.content else 1


def pack_state(state: State) -> ArrayRecord:
    record = ArrayRecord()
    for name, given in state.items():
        values = np.asarray(given, order="C")
        header = _header(values.dtype.str, values.shape)
        data = b"".join((header, values.data if values.size else b""))
        record[name] = flower.array_of(_name_of(values.dtype), values.shape, _NUMPY, data)
    return record


def unpack_state(record: ArrayRecord) -> State:
    return {name: _view(array).copy() for name, array in record.items()}


def payload_bytes(message: Message) -> int:
    """Returns the size of the numbers that travel, or would if each client sent its own."""
    if not is_sum(message):
        return carried_bytes(message)
    return update_count(message) * vector_of(message).size * np.dtype(np.float32).itemsize


def is_sum(message: Message) -> bool:
    is_reply = bool(message.metadata.reply_to_message_id)
    return is_reply and has_vector(message) and SUMMED in message.content


def carried_bytes(message: Message) -> int:
    """Returns the size of the numbers in a message's arrays."""
    if not message.has_content():
        return 0
    records = (record for record in message.content.values() if isinstance(record, ArrayRecord))
    return sum(
        math.prod(array.shape) * np.dtype(array.dtype).itemsize
        for record in records
        for array in record.values()
    )


def _checked(
    message: Message, record: str, name: str, dtype: DTypeLike, shape: tuple[int | None, ...]
) -> NDArray[Any]:
    try:
        array = _view(message.content[record][name])  # type: ignore[arg-type]
    except (KeyError, ValueError, TypeError, EOFError, AttributeError):
        raise MalformedError(f'The array "{name}" is missing or damaged.') from None
    lengths = zip(shape, array.shape, strict=False)
    fits = array.ndim == len(shape) and all(want in (None, got) for want, got in lengths)
    if array.dtype != dtype or not fits:
        raise MalformedError(f'The array "{name}" has another type or shape.')
    return array


@lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


@lru_cache(maxsize=256)
def _header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """The header that np.save would write. Formatting and parsing one costs more than the copy."""
    buffer = io.BytesIO()
    npy.write_array_header_1_0(buffer, {"descr": dtype, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def _view(array: Array) -> NDArray[Any]:
    header = _header(np.dtype(array.dtype).str, tuple(array.shape))
    if not array.data.startswith(header):
        return array.numpy()
    return np.frombuffer(array.data, dtype=array.dtype, offset=len(header)).reshape(array.shape)
