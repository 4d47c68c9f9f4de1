"""Writes `site.toml` and `server.toml` for people to edit. A new policy allows just this run."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import tomli_w

from fedpriv.deploy import layout
from fedpriv.deploy.party_settings import ServerSettings, SiteSettings
from fedpriv.privacy.claims import privacy_curve
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.settings.base import Settings

_DIGITS = 4
_ABOUT_DATA = ("data", "ledger", "protect_against", "min_noise_multiplier")
_NOTES = {
    "server": "Where the proxy is, and how long to go on trying to reach it.",
    "pinned": f"The digest of the folder {layout.APP}. No other code or experiment is run.",
    "data": "This site's rows: the file that came with the bundle, or one of your own.",
    "ledger": "Give every deployment on the same data this one file, so that they share a budget.",
    "protect_against": f"""\
The budget below is for all runs in the ledger together. What it is kept against:
"server" allows runs whose guarantee holds against the server, even one that withholds messages
  or tells sites different stories. It still trusts
  - whoever wrote this bundle, who saw its keys and chose the peers' keys in {layout.APP};
  - the installed fedpriv, and any plugin in {layout.APP};
  - under "distributed", that no more sites collude with the server than
    privacy.colluding_share of all sites, rounded down, or strategy.malicious if that is more;
  - under "correlated", that no more collude than strategy.malicious;
  - with a second server, in place of both, that the two servers do not collude.
  It hides neither that this site takes part, nor how long it takes to answer.
"public" also trusts the server to add the noise, and to keep updates and cohorts secret.
"nobody" allows runs with no guarantee.""",
    "address": "Where sites find the proxy, and where this server finds the SuperLink.",
    "run": "The run's folder.",
    "join_seconds": "How long to wait for sites to connect, and for their replies.",
}


def policy_for(plan: PrivacyPlan, target: float | None) -> dict[str, Any]:
    terms, curve = plan.terms, privacy_curve(plan.terms, plan.forecast())
    epsilon = terms.epsilon_of(curve) if curve else math.inf
    if not math.isfinite(epsilon):
        return {"protect_against": "nobody"}
    return {
        "protect_against": "server" if terms.holds_against_server else "public",
        "max_epsilon": target or math.floor(epsilon * 10**_DIGITS + 1) / 10**_DIGITS,
        "delta": terms.delta,
        "unit": terms.unit,
        "adjacency": terms.adjacency,
        "min_noise_multiplier": math.floor(plan.noise_multiplier * 10**_DIGITS) / 10**_DIGITS,
    }


def site_text(values: Mapping[str, Any]) -> bytes:
    settings = SiteSettings(format=1, **values)
    has_data = settings.name != layout.HELPER
    return _text(settings, left_out=() if has_data else _ABOUT_DATA)


def server_text(values: Mapping[str, Any]) -> bytes:
    return _text(ServerSettings(format=1, **values))


def _text(settings: Settings, left_out: tuple[str, ...] = ()) -> bytes:
    parts = (
        (f"\n{textwrap.indent(_NOTES[key], '# ')}\n" if key in _NOTES else "")
        + tomli_w.dumps({key: value})
        for key, value in settings.table().items()
        if key not in left_out
    )
    return "".join(parts).encode()
