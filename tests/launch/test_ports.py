"""A job on one host opens only the ports that its strategy needs, on loopback, with no proxy."""

import json
import os
import re
import select
import socket
import sys

from tests.launch.jobs import mpirun
from tests.machines import V3, add_tpu

LOOPBACK = "127.0.0.1"
# How many ports ranks 0 and 1 have opened after each strategy has trained in turn. A mesh has
# JAX's coordinator on rank 0, and Gloo on each rank.
PORTS = {"horovod": [0, 0], "mesh": [2, 1], "sharded": [2, 1], "multi_worker": [3, 2]}
if os.environ.get("KERAS_BACKEND") == "jax":
    PORTS = {"multi_worker": [2, 1], "sharded": [2, 1]}


def test_each_strategy_listens_only_where_it_must_and_dials_no_proxy():
    script = f"""if True:
        from tests.launch.jobs import listening
        from tests.launch.train import *
        for strategy in {list(PORTS)}:
            tfdist.fit(build(), *data(), strategy=strategy, verbose=0)
            sys.stdout.write(f"after {{json.dumps([strategy, tfdist.rank(), listening()])}}\\n")
    """
    with socket.create_server((LOOPBACK, 0)) as proxy:
        url = f"http://{LOOPBACK}:{proxy.getsockname()[1]}"
        variables = {"http_proxy": url, "https_proxy": url, "no_proxy": ""}
        job = mpirun([sys.executable, "-c", script], **variables)
        assert not select.select([proxy], [], [], 0)[0], "a rank has dialled the proxy"
    assert job.status == 0, job.output
    found = sorted(map(json.loads, re.findall(r"after (\[.*?\]\])", job.output)))
    assert found == sorted(
        [strategy, rank, [LOOPBACK] * count]
        for strategy, counts in PORTS.items()
        for rank, count in enumerate(counts)
    )


def test_the_hosts_of_a_tpu_join_through_jax_alone(tmp_path):
    add_tpu(tmp_path, [V3])
    script = f"""if True:
        import json, pathlib, sys, tfdist
        from tests.launch.jobs import listening
        from tfdist.cluster.joining import join
        from tfdist.hardware import detect
        detect.ROOT = pathlib.Path({str(tmp_path)!r})
        tfdist.setup(cpu_devices=4)
        import jax, keras
        joined = join(keras.backend.backend()).facts["joined"]
        sys.stdout.write(f"{{joined}} on {{jax.device_count()}} devices\\n")
        sys.stdout.write(f"listens: {{json.dumps(listening())}}\\n")
    """
    job = mpirun([sys.executable, "-c", script])
    assert job.status == 0 and job.output.count("('mesh',) on 8 devices") == 2, job.output
    assert sorted(job.listens) == [[LOOPBACK], [LOOPBACK] * 2]
