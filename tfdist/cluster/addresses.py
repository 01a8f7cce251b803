"""The addresses that ranks listen on and dial. Nothing here sends a packet to a rank."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def job_ip(host: str, hosts: Sequence[str]) -> str | None:
    """Return the IP address at which the other `hosts` can reach this one, `host`.

    The name may resolve to loopback locally, as on Debian, or to a router's address, as in a
    container. The route to the other hosts then identifies the interface.
    """
    named = _own_ip(host)
    if named and not is_loopback(named):
        return named
    for ip in (ip for other in dict.fromkeys(hosts) if other != host for ip in _resolve(other)):
        with suppress(OSError), socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
            probe.connect((ip, 1))  # for UDP this only looks up the route
            if not is_loopback(source := str(probe.getsockname()[0])):
                return source
    return named


def bypass_proxy(hosts: Iterable[str]) -> None:
    """Make gRPC dial these hosts directly. By default even loopback goes through `http_proxy`."""
    # gRPC reads no_proxy only if its own variable is unset.
    listed = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    names = dict.fromkeys(filter(None, [*listed.split(","), *hosts]))
    os.environ["no_grpc_proxy"] = ",".join(names)  # noqa: SIM112


def _own_ip(host: str) -> str | None:
    """Return the local IP address that `host` resolves to, or None if there is none."""
    for ip in _resolve(host):
        with suppress(OSError), socket.socket(family_of(ip)) as probe:
            probe.bind((ip, 0))
            return ip
    return None


def _resolve(host: str) -> list[str]:
    """Return a name's IP addresses, those of version 4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return sorted((str(entry[4][0]) for entry in found), key=family_of)
