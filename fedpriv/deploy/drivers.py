"""Starts, stops and watches a deployment's services, in containers or as local processes."""

import json
import logging
import math
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from fedpriv.deploy import layout, services
from fedpriv.deploy.agreement import Agreement
from fedpriv.deploy.docker_driver import DockerDriver, has_docker, has_stopped
from fedpriv.deploy.party_settings import is_loopback, read_server_settings, read_site_settings
from fedpriv.deploy.progress import Progress, is_served
from fedpriv.deploy.site_ledger import required_ledger
from fedpriv.errors import InputError
from fedpriv.paths import settle
from fedpriv.runs import folder as files

_RECORD = f"{layout.STATE}/process.json"
# Most of it is torch.
_BYTES_PER_SITE = 450 * 2**20
_SECONDS_TO_STOP = 15
_SECONDS_BETWEEN_LOOKS = 0.2


class LocalDriver:
    name = "local processes"

    def __init__(self, parties: dict[str, Path]) -> None:
        self._parties = parties
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._log_starts: dict[str, int] = {}

    def running(self) -> set[str]:
        return {name for name, party in self._parties.items() if _process_of(party)}

    def start(self) -> None:
        """Starts each service that is not running."""
        running = self.running()
        commands = {name: c for name, c in self._commands().items() if name not in running}
        _end([process for name in commands for process in _orphans_of(self._parties[name])])
        self._check_room(set(commands))
        for name, command in commands.items():
            party = self._parties[name]
            (party / layout.STATE).mkdir(exist_ok=True)
            (party / layout.ONLINE).unlink(missing_ok=True)
            with (party / layout.LOG).open("ab") as log:
                self._log_starts[name] = log.tell()
                child = self._children[name] = subprocess.Popen(
                    _local(name, command),
                    cwd=party,
                    env=services.environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            # The start time tells this process from a later one with the same id.
            started = psutil.Process(child.pid).create_time()
            record = {"format": layout.FORMAT, "pid": child.pid, "started": started}
            layout.write_privately(party / _RECORD, json.dumps(record).encode())

    def follow(self, name: str) -> int:
        """Prints a service's log until it ends, and returns its exit status."""
        party, child = self._parties[name], self._children.get(name)
        with (party / layout.LOG).open(encoding="utf-8", errors="replace") as log:
            log.seek(self._log_starts.get(name, 0))
            while True:
                has_ended = child.poll() is not None if child else not _process_of(party)
                print(log.read(), end="", flush=True)
                if has_ended:
                    return child.returncode if child else 0
                if not (party / layout.ONLINE).exists():
                    self._require_the_rest(name)
                time.sleep(_SECONDS_BETWEEN_LOOKS)

    def stop(self) -> None:
        """The server goes first, so that it can record how far it got, and the SuperLink last."""
        last = (layout.PROXY, layout.SUPERLINK)
        nodes = [name for name in self._parties if name not in (layout.SERVER, *last)]
        for names in ([layout.SERVER], nodes, last):
            parties = [self._parties[name] for name in names if name in self._parties]
            _end(list(filter(None, map(_process_of, parties))))
            _end([process for party in parties for process in _orphans_of(party)])
            for party in parties:
                (party / _RECORD).unlink(missing_ok=True)
                (party / layout.ONLINE).unlink(missing_ok=True)
        for child in self._children.values():
            child.poll()

    def _commands(self) -> dict[str, list[str]]:
        if layout.SERVER not in self._parties:
            return {name: services.party_command() for name in self._parties}
        settings = read_server_settings(self._parties[layout.SERVER])
        host, _, port = settings.superlink.rpartition(":")
        commands = {layout.SUPERLINK: services.superlink_command(host, int(port))}
        detour = None
        if services.find_program("nginx"):
            commands[layout.PROXY] = services.proxy_command(services.LOCAL_PROXY_CONFIG)
        elif settings.hosts_sites:
            detour = settings.superlink
            logging.getLogger("fedpriv").warning(
                "nginx is not installed, so the sites talk to the SuperLink directly, on loopback. "
                "Any process of this machine can reach that port in either case."
            )
        else:
            raise InputError("Sites on other machines join through nginx. Install it, or Docker.")
        nodes = self._parties.keys() - {layout.SUPERLINK, layout.PROXY, layout.SERVER}
        commands[layout.SERVER] = services.party_command()
        return commands | {name: services.party_command(detour) for name in sorted(nodes)}

    def _check_room(self, names: set[str]) -> None:
        free = psutil.virtual_memory().available
        if len(names) * _BYTES_PER_SITE > free:
            raise InputError(
                f"{len(names)} services need about {len(names) * _BYTES_PER_SITE / 2**30:.0f} GB, "
                f"and {free / 2**30:.0f} GB are free. Deploy fewer sites, as with "
                "--set data.clients=3, or put them on other machines with --host."
            )
        if layout.SERVER not in self._parties:
            return
        settings = read_server_settings(self._parties[layout.SERVER])
        for name, at in ((layout.SUPERLINK, settings.superlink), (layout.PROXY, settings.address)):
            try:
                if name in names:
                    socket.create_server(("127.0.0.1", int(at.rpartition(":")[2]))).close()
            except OSError as error:
                raise InputError(
                    f"The {name} cannot listen at {at}: {error.strerror}. Stop what uses that "
                    "port, or write the deployment again with another --port."
                ) from None

    def _require_the_rest(self, followed: str) -> None:
        """A service that fails before the run starts, or pauses it, would be waited for in vain."""
        for name, child in self._children.items():
            # Another command may have started it again.
            if name != followed and child.poll() and not _process_of(self._parties[name]):
                path = self._parties[name] / layout.LOG
                raise has_stopped(name, path.read_text(errors="replace"), path)


def _local(name: str, command: list[str]) -> list[str]:
    """Without a shell, the SuperLink and the proxy go on until they are stopped."""
    is_relay = name in (layout.SUPERLINK, layout.PROXY) and shutil.which("sh")
    command = services.installed(command)
    return services.until_the_end(command) if is_relay else command


def _process_of(party: Path) -> psutil.Process | None:
    with suppress(OSError, ValueError, KeyError, TypeError, psutil.Error):
        record = json.loads((party / _RECORD).read_bytes())
        process = psutil.Process(record["pid"])
        if abs(process.create_time() - record["started"]) < 1 and _is_alive(process):
            return process
    return None


def _orphans_of(party: Path) -> list[psutil.Process]:
    """What is left of a service that has died. A killed nginx's worker goes on holding the port."""
    orphans = []
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        session = json.loads((party / _RECORD).read_bytes())["pid"]
        # Each service leads a session of its own, and works in its party's folder.
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == session and party.samefile(process.cwd()):
                    orphans.append(process)
    return [] if _process_of(party) else orphans


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _end(processes: list[psutil.Process]) -> None:
    family = list(processes)
    for process in processes:
        with suppress(psutil.Error):
            family += process.children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    for process in filter(_is_alive, family):
        with suppress(psutil.Error):
            process.kill()


Driver = LocalDriver | DockerDriver


@dataclass(frozen=True)
class Deployment:
    folder: Path
    # The folders of the services that run on this machine, the one to follow first
    parties: dict[str, Path]

    @classmethod
    def at(cls, folder: Path) -> "Deployment":
        settle(folder)
        if (folder / layout.SITE_SETTINGS).is_file():
            return cls(folder, {layout.slug(read_site_settings(folder).name): folder})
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
        if self._marker.exists() and shutil.which("docker"):
            return DockerDriver(self.folder, self.parties)
        return LocalDriver(self.parties)

    def start(self, *, local: bool | None) -> Driver:
        """With None it keeps to the driver in use, or else takes Docker where that works."""
        driver = self.driver()
        if driver.running():
            if local is not None and local != isinstance(driver, LocalDriver):
                raise InputError(
                    f"It is running with {driver.name}. Stop it first with fedpriv deploy down."
                )
        elif self._joins_on_loopback():
            if local is False:
                raise InputError(
                    "This site's server is on loopback, which its container could not reach. Use "
                    "--local, or ask for a deployment that was written with --host."
                )
            self._marker.unlink(missing_ok=True)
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

    def _joins_on_loopback(self) -> bool:
        is_site = (self.folder / layout.SITE_SETTINGS).is_file()
        return is_site and is_loopback(read_site_settings(self.folder).server or "")

    @property
    def _marker(self) -> Path:
        return self.parties[self.leader] / services.IN_DOCKER


def status_of(deployment: Deployment) -> dict[str, Any]:
    running, services = deployment.driver().running(), {}
    for name, party in deployment.parties.items():
        # It may have been started by hand, or this may be asked inside its container.
        is_running = name in running or is_served(party)
        services[name] = {"state": "running" if is_running else "stopped"}
        if (party / layout.SITE_SETTINGS).exists():
            services[name] |= _node(party, is_running=is_running)
    server = deployment.parties.get(layout.SERVER)
    run = server and _run(server, is_running=services[layout.SERVER]["state"] == "running")
    return {"format": layout.FORMAT, "services": services, "run": run}


def run_folder(server: Path) -> Path:
    return Path(os.path.normpath(server / read_server_settings(server).run))


def _node(party: Path, *, is_running: bool) -> dict[str, Any]:
    settings, described = read_site_settings(party), dict[str, Any]()
    progress = Progress.read(party, settings.pinned)
    if progress.ending:
        release = progress.release and str(party / progress.release)
        described |= {"ending": progress.ending, "release": release}
    elif is_running and progress.state == "online":
        described |= {"state": "online", "node_id": str(progress.node_id)}
    elif is_running:
        note = progress.note if progress.state == "connecting" else ""
        described |= {"state": "connecting", "note": note}
    elif progress.state == "failed":
        described |= {"state": "failed", "note": progress.note}
    if settings.name == layout.HELPER:
        return described
    ledger = required_ledger(party / settings.ledger, settings)
    epsilon = ledger.epsilon(settings)
    this_run = ledger.entry(Agreement.read(party).federation_file.run_id, settings.name)
    return described | {
        "rounds_answered": len(this_run.rounds) if this_run else 0,
        "budget": {
            "observer": settings.protect_against,
            "epsilon": epsilon if math.isfinite(epsilon) else None,
            **settings.model_dump(include={"max_epsilon", "delta", "unit", "adjacency"}),
        },
    }


def _run(server: Path, *, is_running: bool) -> dict[str, Any]:
    folder, agreement = run_folder(server), Agreement.read(server)
    progress, rounds = Progress.read(server, agreement.digest), 0
    with suppress(OSError):
        rounds = (folder / files.METRICS).read_bytes().count(b"\n")
    if (status := files.summary_in(folder).get("status")) not in files.ENDINGS:
        if is_running:
            status = progress.state if progress.state in ("running", "paused") else "waiting"
        elif progress.state in ("paused", "failed"):
            status = progress.state
        else:
            status = "interrupted" if (folder / files.LEDGER).exists() else "not started"

    def link_to(name: str) -> str:
        if status in files.ENDINGS:
            return "told of the end" if name in progress.told else "not told of the end"
        return "connected" if is_running and name in progress.connected else "not connected"

    return {
        "folder": str(folder),
        "status": status,
        "note": progress.note if status == progress.state else "",
        "rounds": rounds,
        "planned": agreement.experiment["rounds"],
        "release": progress.release and os.path.normpath(server / progress.release),
        "nodes": {name: link_to(name) for name in agreement.federation_file.members},
    }
