"""The settings of the stock nginx through which sites reach the SuperLink.

Flower's Control API has no login, and shares its port with the nodes' routes.
"""

from fedpriv.deploy import layout

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def proxy_config(*, listen: str, superlink: str, health: str | None = None) -> str:
    """At `health` it answers a container's health check, in plain HTTP."""
    check = f"\n    server {{ listen {health}; return 200; }}\n" if health else ""
    temporary = "\n    ".join(f"{kind}_temp_path {layout.STATE}/{kind};" for kind in _TEMPORARY)
    return f"""\
daemon off;
pid {layout.STATE}/nginx.pid;
error_log stderr warn;
events {{}}

http {{
    access_log off;
    server_tokens off;
    {temporary}
{check}
    server {{
        listen {listen} ssl;
        ssl_protocols TLSv1.3;
        ssl_certificate {layout.CERTIFICATE};
        ssl_certificate_key {layout.CERTIFICATE_KEY};

        # With a path after the address, nginx passes on the path that it matched, with any ".."
        # resolved, and not the one that was typed.
        location /v1/fleet/ {{
            proxy_pass https://{superlink}/v1/fleet/;
            proxy_http_version 1.1;
            proxy_ssl_protocols TLSv1.3;
            proxy_ssl_trusted_certificate {layout.AUTHORITY};
            proxy_ssl_name {layout.SUPERLINK};
            proxy_ssl_verify on;
            proxy_request_buffering off;
            proxy_buffering off;
            client_max_body_size 2g;
        }}

        location / {{
            return 403;
        }}
    }}
}}
"""
