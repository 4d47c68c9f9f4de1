"""Joins a Ray cluster that someone else has started, and leaves it running."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fedpriv.engine.ray_runtime import interrupts_deferred, launching
from fedpriv.engine.resources import ray_is_available
from fedpriv.errors import InputError
from fedpriv.settings.validation import show

_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}")
_SECONDS_TO_ANSWER = 10
WITHOUT_IT = 'To run on this machine instead, set engine.backend to "local".'


def setting(address: str) -> str:
    return f"engine.address = {show(address)}"


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Raises InputError within seconds, where Ray itself would go on trying for minutes."""
    if not _ADDRESS.fullmatch(address):
        raise InputError(
            f"{setting(address)} is not the host and port of a cluster's head. Write it as "
            '`ray start --head` prints it, like "10.0.0.1:6379".'
        )
    if not ray_is_available():
        raise InputError(f"{setting(address)} needs Ray, on Linux or macOS. {WITHOUT_IT}")
    import ray
    from ray._private.services import find_node_ids

    nodes = _node_ids(address)
    if ray.is_initialized():
        if ray.get_runtime_context().get_node_id() not in nodes:
            raise InputError(
                f"{setting(address)} is not the Ray that this program has joined already, and "
                "it can join only one. Call ray.shutdown() first, or remove the setting."
            )
        yield
        return
    if nodes.isdisjoint(find_node_ids()):
        raise InputError(
            f"{setting(address)} is a Ray cluster, but this machine is none of its nodes. Run "
            f"fedpriv on one, or join with `ray start --address={address} --num-cpus=0`."
        )
    try:
        with launching():
            try:
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, RuntimeError) as error:
                raise InputError(
                    f"{setting(address)} cannot be joined: {error.__cause__ or error}\n{WITHOUT_IT}"
                ) from error
        yield
    finally:
        with interrupts_deferred():
            ray.shutdown()


def _node_ids(address: str) -> set[str]:
    """Asks the head directly, since Ray's own client has no way to give up early."""
    import grpc
    from ray._private.grpc_utils import init_grpc_channel
    from ray.core.generated.gcs_service_pb2 import GetAllNodeInfoRequest  # type: ignore[attr-defined]
    from ray.core.generated.gcs_service_pb2_grpc import NodeInfoGcsServiceStub

    with init_grpc_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        ask = NodeInfoGcsServiceStub(channel).GetAllNodeInfo
        try:
            reply = ask(GetAllNodeInfoRequest(), timeout=_SECONDS_TO_ANSWER)
        except grpc.RpcError as error:
            raise InputError(
                f"No Ray cluster answers at {setting(address)}: {error.details()}. Check that the "
                f"head runs, and that this is the port that it prints, usually 6379. {WITHOUT_IT}"
            ) from None
    return {node.node_id.hex() for node in reply.node_info_list}
