"""Ties a site to the ledger of its data, in its settings and in its compose project."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from fedpriv.deploy import layout, services
from fedpriv.deploy.known_ledgers import KnownLedgers
from fedpriv.deploy.party_settings import SiteSettings, changed_site_settings, read_site_settings
from fedpriv.deploy.site_ledger import required_ledger
from fedpriv.paths import replace_file


def ledger_for(party: Path, settings: SiteSettings) -> tuple[Path, KnownLedgers]:
    """Returns the ledger that a site is to use, and all that its own file has been charged to."""
    own, file = party / settings.ledger, party / settings.data
    required_ledger(own, settings)
    known = KnownLedgers([file] if settings.data != layout.ROWS and file.exists() else [])
    return known.for_a_site(own) if settings.ledger == layout.LEDGER else own, known


def follow_data(party: Path, project: Path) -> None:
    """Has a site continue the budget of its data. `project` is the folder of its compose file."""
    settings = read_site_settings(party)
    if settings.name == layout.HELPER:
        return
    ledger, known = ledger_for(party, settings)
    known.continue_in(ledger)
    if ledger.resolve() != (party / settings.ledger).resolve():
        changed = changed_site_settings(party, {"ledger": str(ledger)})
        replace_file(party / layout.SITE_SETTINGS, changed)
    elif not Path(settings.ledger).is_absolute():
        return
    mount_ledger(project / layout.COMPOSE, [layout.slug(settings.name)], ledger)


def mount_ledger(compose: Path, sites: Iterable[str], ledger: Path) -> None:
    """Lets containers reach a ledger outside their folders, under the path that it has here."""
    home = ledger.parent.parent
    # A folder that the user has chosen may hold much else, whose owner must not change.
    if (home / layout.SITE_SETTINGS).exists() or list(home.iterdir()) == [home / layout.STATE]:
        services.hand_over(home)
    if not compose.exists():
        return
    # Compose reads a dollar sign as the start of a variable.
    place, content = str(ledger.parent).replace("$", "$$"), yaml.safe_load(compose.read_bytes())
    lists = (content["services"].get(site, {}).get("volumes", []) for site in sites)
    lacking = [volumes for volumes in lists if place not in map(_target, volumes)]
    for volumes in lacking:
        volumes.append({"type": "bind", "source": place, "target": place})
    if lacking:
        replace_file(compose, services.compose_text(content))


def _target(volume: str | dict[str, Any]) -> str:
    return volume["target"] if isinstance(volume, dict) else [*volume.split(":"), ""][1]
