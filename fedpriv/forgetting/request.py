"""One client's wish to leave a run: the options, and the experiment that remains."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from fedpriv.deploy.layout import site_name
from fedpriv.engine.client_half import Site
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment
from fedpriv.forgetting.naming import client_id
from fedpriv.forgetting.origin import Origin
from fedpriv.privacy.settings import SMALLEST_DELTA
from fedpriv.runs.preparation import prepare_site
from fedpriv.settings.base import Count, Settings

Mode = Literal["covered", "estimate", "verified", "retrain"]


class Options(Settings):
    mode: Literal["auto", Mode] = "auto"
    epsilon: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    delta: Annotated[float, Field(ge=SMALLEST_DELTA, lt=1)] | None = None
    tolerance: Annotated[float, Field(gt=0, le=1e3)] = 1e-3
    max_rounds: Count = 100
    client_gone: bool = False


class Request:
    """Raises InputError for a client that the run does not have."""

    def __init__(self, origin: Origin, client: Any, options: Options) -> None:
        self.origin, self.options = origin, options
        data, names = origin.summary["data"], self._names()
        hides_names = data.get("task") == "ratings" and not data.get("synthetic")
        self.client = client_id(
            client, clients=origin.clients, names=names, hides_names=hides_names and not names
        )
        self.name = names[self.client] if names else None
        if self.client in origin.forgotten:
            raise InputError(
                f"Client {self.client} has already left the run in {origin.path}. To forget it in "
                "another mode, start from the folder that still held it."
            )
        self.forgotten = sorted([*origin.forgotten, self.client])
        if len(self.forgotten) == origin.clients:
            raise InputError(f"Client {self.client} is the run's last. Delete the model instead.")
        self.poisoners: list[int] = origin.summary.get("poisoning", {}).get("clients", [])

    @property
    def changes(self) -> dict[str, Any]:
        """The overrides that turn the run's experiment into the one without the client."""
        changes: dict[str, Any] = {"data.forgotten": self.forgotten, "attacks": []}
        if self.client in self.poisoners:
            changes["poisoning.clients"] = [c for c in self.poisoners if c != self.client]
        return changes

    @cached_property
    def experiment(self) -> Experiment:
        # The run's own site shows that the data and the settings are still the same.
        _ = self.origin.site
        return self.origin.experiment_with(self.changes)

    @cached_property
    def site(self) -> Site:
        return prepare_site(self.experiment)

    def _names(self) -> list[str]:
        origin = self.origin
        if names := origin.summary["data"].get("client_names"):
            return list(names)
        if origin.is_deployed:
            return list(map(site_name, range(origin.clients)))
        # The summary leaves out a long list.
        is_long = origin.clients > 1000 and origin.run._preprocessing
        return list(origin.site.data.client_names) if is_long else []
