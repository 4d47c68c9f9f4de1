"""Finds what a folder holds, a whole deployment or one node's bundle, and what drives it."""

from dataclasses import dataclass
from pathlib import Path

from fedpriv.deploy import layout
from fedpriv.deploy.docker_driver import DockerDriver, has_docker
from fedpriv.deploy.local_driver import LocalDriver
from fedpriv.deploy.party_settings import read_server_settings, read_site_settings
from fedpriv.errors import InputError

Driver = LocalDriver | DockerDriver
# Its presence says that containers were started, so that Docker is asked only about those.
_IN_DOCKER = f"{layout.STATE}/in-docker"


@dataclass(frozen=True)
class Deployment:
    folder: Path
    # The folders of the services that run on this machine, the one to follow first
    parties: dict[str, Path]

    @classmethod
    def at(cls, folder: Path) -> "Deployment":
        if (folder / layout.SITE_SETTINGS).is_file():
            return cls(folder, {read_site_settings(folder).name: folder})
        if not (folder / layout.SERVER / layout.SERVER_SETTINGS).is_file():
            raise InputError(
                f"{folder} is neither a deployment nor a site's bundle. Write one with "
                "fedpriv deploy init EXPERIMENT --out DIR."
            )
        own = [folder / name for name in (layout.SERVER, layout.SUPERLINK, layout.PROXY)]
        nodes = layout.nodes_in(folder) if read_server_settings(own[0]).hosts_sites else []
        return cls(folder, {party.name: party for party in (*own, *nodes)})

    @property
    def leader(self) -> str:
        return next(iter(self.parties))

    def driver(self) -> Driver:
        """Returns the one that started the services."""
        if self._marker.exists():
            return DockerDriver(self.folder, self.parties[self.leader])
        return LocalDriver(self.parties)

    def start(self, *, local: bool | None) -> Driver:
        """With None it keeps to the driver in use, or else takes Docker where that works."""
        driver = self.driver()
        if driver.running():
            if local is not None and local != isinstance(driver, LocalDriver):
                raise InputError(
                    f"It is running with {driver.name}. Stop it first with fedpriv deploy down."
                )
        elif not local and (self.folder / layout.COMPOSE).exists() and has_docker():
            self._marker.touch()
        elif local is False:
            raise InputError(
                f"--docker needs {self.folder / layout.COMPOSE}, and a Docker engine that answers, "
                "with its compose plugin. Start Docker, or use --local."
            )
        else:
            self._marker.unlink(missing_ok=True)
        driver = self.driver()
        driver.start()
        return driver

    def stop(self, driver: Driver) -> None:
        driver.stop()
        self._marker.unlink(missing_ok=True)

    @property
    def _marker(self) -> Path:
        return self.parties[self.leader] / _IN_DOCKER
