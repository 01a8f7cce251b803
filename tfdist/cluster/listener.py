"""Taking over an in-process server's listening socket, to rebind it and to delay opening it.

TensorFlow's server listens on every interface, with no setting for that, and must start before
the first tensor is made, which is before anyone has chosen a strategy. Linux lets a socket whose
port it chose itself be shut and bound again, and the server's event loop stays subscribed to it.
"""

from __future__ import annotations

import os
import socket
import sys
import tempfile
from contextlib import suppress

from tfdist.cluster.addresses import family_of


def can_move() -> bool:
    """Return whether this system lets a listening socket be bound again."""
    if sys.platform != "linux":
        return False
    with suppress(OSError), socket.create_server(("127.0.0.1", 0)) as probe:
        probe.shutdown(socket.SHUT_RD)
        probe.bind(("127.0.0.1", 0))
        return True
    return False


def listening() -> set[int]:
    """Return the file descriptors on which this process listens for TCP connections."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # Most are not sockets, and another thread may close one at any time.
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as s:
            is_tcp = s.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
            if is_tcp and s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.add(descriptor)
    return found


class Listener:
    """A server's socket, which refuses every connection until `open` is called."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._socket = socket.socket(fileno=os.dup(descriptor))
        # The server gives up for good if `accept` fails, so meanwhile it gets a socket to accept
        # from that nobody can reach.
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as folder,  # a socket's path must be short
            socket.socket(socket.AF_UNIX) as idle,
        ):
            idle.bind(f"{folder}/idle")
            idle.listen()
            idle.setblocking(False)
            os.dup2(idle.fileno(), descriptor, inheritable=False)
        self._socket.shutdown(socket.SHUT_RD)

    def bind(self, ip: str, port: int) -> None:
        self._socket.bind((ip if family_of(ip) == self._socket.family else f"::ffff:{ip}", port))

    def open(self) -> None:
        with self._socket:
            self._socket.listen(socket.SOMAXCONN)
            os.dup2(self._socket.fileno(), self._descriptor, inheritable=False)
