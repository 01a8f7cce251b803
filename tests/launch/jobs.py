"""Starting real jobs. All their traffic stays on this machine."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

TRAIN = Path(__file__).with_name("train.py")


class Ended(NamedTuple):
    status: int
    output: str
    at: float

    @property
    def results(self):
        return re.findall(r"result: (\w+ \d \w+)", self.output)

    @property
    def listens(self):
        """What each rank listened on at its end, as `listening` gave it."""
        return [json.loads(found) for found in re.findall(r"listens: (\[.*?\])", self.output)]

    def seconds_after_the_fault(self, output=None):
        return self.at - float(re.search(r"fault at ([\d.]+)", output or self.output)[1])


def listening():
    """The IP address of each TCP socket on which this process listens, as the kernel lists it."""
    table = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
    own = [line.split()[3] for line in table.splitlines() if f"pid={os.getpid()}," in line]
    return sorted(each.rpartition(":")[0].strip("[]").removeprefix("::ffff:") for each in own)


def training(**arguments):
    return [sys.executable, str(TRAIN), json.dumps(arguments)]


def start(command, **environment):
    return subprocess.Popen(
        command,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait(process):
    try:
        output, _ = process.communicate(timeout=150)
    finally:
        process.terminate()
    return Ended(process.returncode, output, time.time())


def mpirun(command, launcher="mpirun.openmpi", **environment):
    return wait(start([launcher, "-np", "2", *command], **environment))


def start_by_hand(command, addresses=None, prefixes=((), ()), **environment):
    """With TF_CONFIG, so that no launcher watches the processes."""
    with ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in prefixes]
        first, second = addresses or [f"127.0.0.1:{each.getsockname()[1]}" for each in free]
    cluster = {"chief": [first], "worker": [second]}
    configs = [{"cluster": cluster, "task": {"type": kind, "index": 0}} for kind in cluster]
    return [
        start([*prefix, *command], TF_CONFIG=json.dumps(config), **environment)
        for prefix, config in zip(prefixes, configs, strict=True)
    ]


def by_hand(*arguments, **keywords):
    return [wait(process) for process in start_by_hand(*arguments, **keywords)]
