"""Who is let into a job, and where its ranks listen. All sockets are the tests' own."""

import os
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfdist.cluster import addresses, links
from tfdist.hardware.launcher import Job


def test_only_a_rank_with_the_invitation_is_linked_and_then_the_port_closes():
    invitations = queue.Queue()
    with ThreadPoolExecutor(1) as thread:
        chief = thread.submit(
            links.connect, Job(0, 2), "localhost", "127.0.0.1", invitations.put, 1
        )
        invitation = invitations.get(timeout=10)
        address = "127.0.0.1", links._INVITATION.unpack(invitation)[1]
        socket.create_server(("127.0.0.2", address[1])).close()  # it listens on one address only
        for greeting in (links._GREETING.pack(bytes(16), 1, 0), b"hello"):
            with socket.create_connection(address, 10) as other_job:
                other_job.sendall(greeting)
                assert other_job.recv(1) == b""
        (own,) = links.connect(Job(1, 2), "localhost", "127.0.0.1", lambda _: invitation, 1)
        (chiefs,) = chief.result(10)
    links.send(own[0], "from rank 1")
    assert links.receive(chiefs[1]) == "from rank 1"
    socket.create_server(address).close()  # it would be in use


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_job_on_one_host_listens_on_loopback(host):
    assert addresses.job_ip(host, [host, "127.0.0.1"]) == "127.0.0.1"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, "a,b"),
        ({"no_proxy": ".lab"}, ".lab,a,b"),
        ({"no_proxy": ".lab", "no_grpc_proxy": "b,c"}, "b,c,a"),
    ],
)
def test_the_ranks_are_added_to_the_hosts_that_bypass_the_proxy(before, after, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(before))
    addresses.bypass_proxy(["a", "b", "a"])
    assert os.environ == before | {"no_grpc_proxy": after}
