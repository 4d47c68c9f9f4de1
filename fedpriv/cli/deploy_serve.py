"""`fedpriv deploy serve`."""

import logging
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedpriv.cli.output import print_results
from fedpriv.cli.signals import ending_tidily
from fedpriv.deploy import layout, party_settings
from fedpriv.errors import InputError, RunError
from fedpriv.paths import user_path
from fedpriv.watcher import Watcher

_log = logging.getLogger("fedpriv.deploy")


def serve(folder: Path, address: str | None) -> None:
    party = user_path(folder).absolute()
    try:
        address = address and party_settings.checked_address(address)
    except ValueError as error:
        raise InputError(f"--address {address} {error}") from None
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _log.handlers, _log.propagate = [handler], False
    _log.setLevel(logging.INFO)
    with ending_tidily():
        if (party / layout.SERVER_SETTINGS).exists():
            _serve_run(party, address)
        elif (party / layout.SITE_SETTINGS).exists():
            settings = party_settings.read_site_settings(party)
            from fedpriv.deploy.node_service import serve_node

            with suppress(KeyboardInterrupt):
                serve_node(party, settings, address or settings.server)
        else:
            raise InputError(
                f"{folder} has neither {layout.SITE_SETTINGS} nor {layout.SERVER_SETTINGS}. Give a "
                "site's bundle, or a deployment's server folder."
            )


def _serve_run(party: Path, address: str | None) -> None:
    settings = party_settings.read_server_settings(party)
    from fedpriv.deploy.server import serve_run
    from fedpriv.report.guarding import fault_sentence

    summary = serve_run(party, settings, address or settings.superlink, _RoundLog()).summary
    print_results(summary, None)
    if fault := fault_sentence(summary):
        raise RunError(fault)


class _RoundLog(Watcher):
    def stage_began(self, name: str, rounds: int) -> None:
        self._rounds = rounds

    def round_ended(self, metrics: Mapping[str, Any]) -> None:
        shown = (key for key in ("accuracy", "mse", "rmse", "epsilon") if metrics.get(key))
        figures = "".join(f", {key} {metrics[key]:.4g}" for key in shown)
        _log.info("Round %d of %d%s", metrics["round"], self._rounds, figures)
