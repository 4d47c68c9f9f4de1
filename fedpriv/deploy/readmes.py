"""The one page in each folder that tells its holder what it is. None holds a user's text."""

from pathlib import Path

from fedpriv.deploy import layout

_JOINING = """\
1. Send `request.json` to the server's operator. It holds a name and public keys.
2. You get back an invitation, a ZIP file. Run `fedpriv deploy join . INVITATION`. It shows what the
   run would do, cost and trust, and changes nothing until you agree.
3. Before you agree, reach every party that it lists, by a way that does not pass through the
   server's operator. Each must see the same fingerprint for the run, and the same one for itself.
4. Run `fedpriv deploy up .`, or `docker compose up`. The only connection is outwards, over TLS, to
   `server` in `site.toml`. Open no port.

`fedpriv deploy status .` shows how things stand, and `fedpriv deploy down .` stops. For another
run, with this deployment or a new one, join its invitation from this same folder.
"""
_NEW_KEYS = """\
If a key may have been copied, run `fedpriv deploy enrol NAME --out . --new-keys`, send the new
`request.json`, and tell your peers.
"""
_COMMON_FILES = """\
| `app/`, `ca.crt` | The run that was joined, and its server's certificate authority. | |
| `compose.yaml`, `image/` | The container, built from the fedpriv that is installed here. | |
"""

SITE = f"""\
# A site in a federation

This folder lets your data help to train a model, or to answer questions, without leaving it. It
runs only what you have agreed to, and refuses anything that would pass its privacy budget.

## Taking part

First put your file here, and name it under `data` in `site.toml`. Set your limits there too.

{_JOINING}
## What is here

| File | What it is | Care |
|---|---|---|
| `node.key`, `identity.key` | This site's private keys. | Never send them. |
| `site.toml` | Your policy: the data, the budget and the pinned run. | Only you change it. |
| `state/ledger.json` | What all runs on this data have spent. | Back it up. Never roll it back. |
| `state/release-*/` | A run's verified model and certificate. | It may be shared. |
| `state/` | Logs, and what a run needs to go on after a restart. | As private as the data. |
{_COMMON_FILES}
You may delete rows from your file at any time. They count as zeros from the next message on.

{_NEW_KEYS}"""

HELPER = f"""\
# The second server of a federation

Sites split what they send between the first server and this one, so that neither can read it. That
holds only while the two do not work together: the first server's operator must have no access here.

## Taking part

{_JOINING}
## What is here

| File | What it is | Care |
|---|---|---|
| `node.key`, `identity.key` | This server's private keys. | Never send them. |
| `site.toml` | The run that is pinned. | Only you change it. |
| `state/` | Logs, and what a run needs to go on after a restart. | Keep it private. |
{_COMMON_FILES}
{_NEW_KEYS}"""

_SERVERS_FILES = """\
| `server/` | The run, `server.toml`, and any test rows. |
| `superlink/`, `proxy/` | Flower's SuperLink and the nginx before it, each with a private key. |
| `runs/` | Each run's model, ledger and report, and its release. |
| `compose.yaml`, `image/` | The containers. |
"""

SERVER = f"""\
# The server of a federation

This folder holds no site's private key and no site's own rows.

1. Send each site its file in `invitations/`. It runs `fedpriv deploy join`, and then starts.
2. Let sites reach `address` in `server/server.toml`. No other port is needed.
3. Run `fedpriv deploy up .`, or `docker compose up`. `fedpriv deploy status .` shows how far it is.

For another run, use `fedpriv deploy init EXPERIMENT --out . --next`, and send the new invitations.
There, `--site REQUEST` adds a site or takes its new keys, and `--revoke NAME` removes one.

| Folder | What it holds |
|---|---|
| `invitations/` | The run and everyone's public keys, for each site. |
{_SERVERS_FILES}"""

TRIAL = f"""\
# A trial of a federation on one machine

Run `fedpriv deploy up .`, or `docker compose up`. `fedpriv deploy status .` shows how far it is.
For another run, use `fedpriv deploy init EXPERIMENT --out . --next`.

Whoever holds this folder has every party's keys and rows, so it protects nothing from them. Real
sites make their own keys, with `fedpriv deploy enrol`.

| Folder | What it holds |
|---|---|
| `site-0/` and so on | Each site's keys, policy and rows. |
{_SERVERS_FILES}"""

TRIAL_NODE = """\
# One party of a trial

The folder above starts it. `site.toml` has its policy, and names its rows and its ledger, if it has
any. `app/` is the run that it has pinned.

Whoever wrote the trial made the keys here, so do not hand this folder to a real site. That makes
its own, with `fedpriv deploy enrol`.
"""


def write(folder: Path, page: str) -> None:
    (folder / layout.README).write_bytes(page.encode())
