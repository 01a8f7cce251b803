"""TCP connections from every rank to the chief, which carry plain values."""

from __future__ import annotations

import hmac
import json
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from tfdist.cluster.addresses import family_of
from tfdist.errors import JobError
from tfdist.hardware.launcher import Job
from tfdist.packing import pack, unpack

# Connections by peer rank. The chief has one to every other rank; the others, one to the chief.
Links = dict[int, Connection]
# Returns the chief's bytes on every rank. All ranks must pass the same number of bytes.
Broadcast = Callable[[bytes], bytes]

_INVITATION = struct.Struct("!256sH16s")  # the chief's host, its port, and a secret
_GREETING = struct.Struct("!16sIB")  # that secret, a rank, and which of its links this is
INVITATION_BYTES = _INVITATION.size
_CONNECT_SECONDS = 120
_HOST_FIX = (
    "Let the ranks reach one another's TCP ports, and set TFDIST_HOST on each host to its address "
    "if the others cannot reach it by its host name."
)


def connect(job: Job, host: str, ip: str, broadcast: Broadcast, count: int) -> list[Links]:
    """Connect every rank to the chief. Return `count` sets of links, one for each thread.

    The others dial the chief's `host`, and it listens only on its `ip`.
    """
    is_chief = job.rank == 0
    links = _accept(job, host, ip, broadcast, count) if is_chief else _dial(job, broadcast, count)

    def close() -> None:  # a loader's worker would keep a dead rank's links open
        for link in (link for each in links for link in each.values()):
            link.close()

    os.register_at_fork(after_in_child=close)
    return links


def send(link: Connection, value: Any) -> None:
    blobs: list[Any] = []

    def store(blob: Any) -> int:
        blobs.append(blob)
        return len(blobs) - 1

    packed = pack(value, store)
    header = json.dumps([packed, [len(blob) for blob in blobs]]).encode()
    link.send_bytes(b"".join([header, b"\n", *blobs]))


def receive(link: Connection) -> Any:
    message = link.recv_bytes()
    start = message.index(b"\n") + 1
    packed, sizes = json.loads(message[:start])
    blobs = []
    for size in sizes:
        blobs.append(memoryview(message)[start : start + size])
        start += size
    return unpack(packed, blobs.__getitem__)


def _accept(job: Job, host: str, ip: str, broadcast: Broadcast, count: int) -> list[Links]:
    links: list[Links] = [{} for _ in range(count)]
    secret = secrets.token_bytes(16)
    with socket.create_server((ip, 0), family=family_of(ip), backlog=4096) as server:
        broadcast(_INVITATION.pack(host.encode(), server.getsockname()[1], secret))
        server.settimeout(1)
        deadline = time.monotonic() + _CONNECT_SECONDS
        while absent := [r for r in range(1, job.size) if any(r not in each for each in links)]:
            if time.monotonic() > deadline:
                raise JobError(f"Rank {absent[0]} did not reach rank 0 at {host}. {_HOST_FIX}")
            with suppress(OSError, struct.error), server.accept()[0] as connection:
                connection.settimeout(5)
                given, rank, which = _GREETING.unpack(connection.recv(_GREETING.size))
                if hmac.compare_digest(given, secret):
                    links[which][rank] = _link(connection)
    return [dict(sorted(each.items())) for each in links]


def _dial(job: Job, broadcast: Broadcast, count: int) -> list[Links]:
    name, port, secret = _INVITATION.unpack(broadcast(bytes(INVITATION_BYTES)))
    host, links = name.rstrip(b"\0").decode(), []
    for which in range(count):
        try:
            connection = socket.create_connection((host, port), _CONNECT_SECONDS)
        except OSError as error:
            raise JobError(
                f"Rank {job.rank} cannot reach rank 0 at {host}, port {port} ({error}). {_HOST_FIX}"
            ) from None
        connection.sendall(_GREETING.pack(secret, job.rank, which))
        links.append({0: _link(connection)})
    return links


def _link(connection: socket.socket) -> Connection:
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connection.detach())
