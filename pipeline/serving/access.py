"""Who may use the server: where it listens, its key, and the Host and Origin headers.

Any web page can send requests to loopback. The Origin check refuses cross-site requests, and the
Host check refuses DNS rebinding, in which a site's name is pointed at this machine.
"""

import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from deltafin_pipe.serving.protocol.errors import ApiError
from deltafin_pipe.util.errors import InputError

KEY_VARIABLE = "DELTAFIN_PIPE_API_KEY"

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?", re.ASCII)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s]+")


@dataclass(frozen=True, kw_only=True)
class Access:
    key: str | None
    exposed: bool  # the server listens beyond loopback
    hosts: frozenset[str]
    origins: frozenset[str]

    def check_source(self, headers: Mapping[str, str]) -> None:
        host = headers.get("host", "").lower()
        if not self._allows_host(_host_name(host)):
            raise ApiError(
                f"the Host header {host[:100]!r} is not this server's name: add it with "
                "--allow-host",
                403,
                "host_not_allowed",
            )
        origin = headers.get("origin")
        if origin not in (None, f"http://{host}", *self.origins) and "*" not in self.origins:
            raise ApiError(
                f"pages from {str(origin)[:100]!r} may not use this server: add it with "
                "--allow-origin",
                403,
                "origin_not_allowed",
            )

    def has_key(self, headers: Mapping[str, str]) -> bool:
        """Whether the request has the right API key, or the server requires none."""
        if self.key is None:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(key.strip().encode(), self.key.encode()) for key in given)

    def check_key(self, headers: Mapping[str, str]) -> None:
        if not self.has_key(headers):
            problem = (
                "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or "
                "`x-api-key: KEY`"
            )
            raise ApiError(problem, 401, "invalid_api_key")

    def _allows_host(self, name: str) -> bool:
        if name in self.hosts or "*" in self.hosts:
            return True
        try:  # an IP address cannot be rebound, and behind NAT the server does not know its own
            return ipaddress.ip_address(name).is_loopback or self.exposed
        except ValueError:
            return False


def plan_access(
    host: str,
    address: str,
    key: str | None,
    allow_no_key: bool = False,
    hosts: tuple[str, ...] = (),
    origins: tuple[str, ...] = (),
) -> Access:
    """Check the access options. `address` is what `host` resolved to."""
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise InputError(
            "the API key is empty, or is not printable ASCII without spaces: change it"
        )
    exposed = not ipaddress.ip_address(address).is_loopback
    if exposed and key is None and not allow_no_key:
        raise InputError(
            f"--host {host} would let other machines use the model: give --api-key, set "
            f"{KEY_VARIABLE}, or accept that with --allow-no-key"
        )
    names = {"localhost", host.lower()}
    if exposed:
        own = socket.gethostname().lower()
        names |= {own, f"{own.partition('.')[0]}.local"}
    for name in hosts:
        if not (known := "*" if name == "*" else _host_name(name.lower())):
            raise InputError(f"--allow-host {name} is not a host name: write it like llm.example")
        names.add(known)
    origins = tuple(origin.lower().rstrip("/") for origin in origins)
    for origin in origins:
        if origin not in ("*", "null") and not _ORIGIN.fullmatch(origin):
            raise InputError(
                f"--allow-origin {origin} is not an origin: write it like http://localhost:3000"
            )
    return Access(key=key, exposed=exposed, hosts=frozenset(names), origins=frozenset(origins))


def _host_name(header: str) -> str:
    match = _HOST.fullmatch(header)
    return (match[1] or match[2]).removesuffix(".") if match else ""
