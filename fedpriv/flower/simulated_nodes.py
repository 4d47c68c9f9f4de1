"""Tells a simulated node from a real one, by signs that no server can send."""

import traceback

from flwr.app import Context

_FLOWERS_ACTOR = "flwr.simulation.ray_transport.ray_actor"


class SimulatedContext(Context):
    """The Context of a node under `fedpriv.simulate`."""


def is_simulated(context: Context) -> bool:
    """Tells whether fedpriv's simulator or Flower's made this call. In doubt a node is real."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return isinstance(context, SimulatedContext) or _FLOWERS_ACTOR in callers
