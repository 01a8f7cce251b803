"""A rank's place on its host, and the GPU that goes with it."""

import json
import os
import socket
import subprocess
import sys

import pynvml
import pytest
import tensorflow as tf

from tests import machines
from tfdist.hardware import launcher, tf_devices
from tfdist.hardware.gpus import visible_gpus

SLURM = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": "2" for name in ("RANK", "LOCAL_RANK")}
OPEN_MPI |= {f"OMPI_COMM_WORLD_{name}": "4" for name in ("SIZE", "LOCAL_SIZE")}
CLUSTER = {"cluster": {"worker": ["a:1", "b:1", "b:2"]}, "task": {"type": "worker", "index": 2}}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (OPEN_MPI, ("Open MPI", 2, "127.0.0.1")),
        ({**SLURM, **OPEN_MPI, "TFDIST_HOST": "node"}, ("Open MPI", 2, "node")),
        ({**SLURM, "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, ("Slurm", 1, socket.gethostname())),
        ({**SLURM, "PMI_RANK": "5", "PMI_SIZE": "8"}, ("Slurm", 1, socket.gethostname())),
        ({"TF_CONFIG": json.dumps(CLUSTER)}, ("TF_CONFIG", 1, "b")),
        ({**SLURM, "TF_CONFIG": json.dumps(CLUSTER)}, ("TF_CONFIG", 1, "b")),
        (
            {"PMI_RANK": "0", "PMI_SIZE": "1", "TF_CONFIG": json.dumps(CLUSTER)},
            ("TF_CONFIG", 1, "b"),
        ),
        ({**OPEN_MPI, "TF_CONFIG": json.dumps(CLUSTER)}, ("Open MPI", 2, "127.0.0.1")),
    ],
)
def test_the_local_rank_and_the_address_come_from_the_launcher(environ, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", environ)
    job = launcher.current_job()
    assert (job.launcher, launcher.local_rank(job), launcher.own_host(job)) == expected


@pytest.mark.parametrize(
    ("terminal", "more", "expected"),
    [
        (True, {}, (1, None)),
        (True, {"PMI_RANK": "0", "PMI_SIZE": "8"}, (1, None)),  # pmi2 is the site's default
        (True, OPEN_MPI, (4, "Open MPI")),  # mpirun from that shell
        (False, {}, (8, "Slurm")),  # srun from that shell
        (True, {"SLURM_TASK_PID": str(os.getpid())}, (8, "Slurm")),  # srun --pty python
    ],
)
def test_a_shell_from_srun_is_no_job_but_what_is_launched_from_it_is(
    terminal, more, expected, monkeypatch
):
    keyboard, screen = os.openpty()
    with subprocess.Popen(["cat"], stdin=screen if terminal else subprocess.PIPE) as task:
        shell = {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(task.pid)}
        monkeypatch.setattr(os, "environ", SLURM | shell | more)
        job = launcher.current_job()
        task.kill()
    os.close(keyboard), os.close(screen)
    assert (job.size, job.launcher) == expected


@pytest.mark.parametrize(
    ("launched_by", "bound", "allowed", "ranks", "expected"),
    [
        ("Open MPI", 2, 32, 2, 2),  # its default for two ranks: the two threads of one core
        ("Open MPI", 16, 32, 4, None),  # and for more: a socket
        ("Open MPI", 2, 2, 2, None),  # in a small container
        ("Slurm", 4, 4, 4, None),  # the job's cores are shared
        ("Slurm", 1, 4, 4, 1),  # no --cpus-per-task
        ("Slurm", 4, 8, 2, None),
    ],
)
def test_a_rank_with_fewer_cores_than_its_share_is_noticed(
    launched_by, bound, allowed, ranks, expected, monkeypatch
):
    cores = [range(bound)]
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, asked: cores.append(asked[:allowed]))
    assert launcher.narrow_binding(launcher.Job(0, 8, launched_by), ranks) == expected


def test_looking_at_a_real_binding_leaves_it_in_place():
    code = """if True:
        import os
        from tfdist.hardware.launcher import Job, narrow_binding
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(narrow_binding(Job(), ranks_here=1), len(os.sched_getaffinity(0)))
    """
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["1" if len(os.sched_getaffinity(0)) > 1 else "None", "1"]


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, ["GPU-a1", "GPU-a2", "GPU-b1"]),
        ("2, 0", ["GPU-b1", "GPU-a1"]),
        ("GPU-b,GPU-a2", ["GPU-b1", "GPU-a2"]),
        ("MIG-c", ["MIG-c"]),
        ("1,7,0", ["GPU-a2"]),
        ("GPU-a", []),
        ("-1", []),
        ("", []),
    ],
)
def test_gpus_are_counted_as_cuda_sees_them(variable, expected, monkeypatch, tmp_path):
    machines.become(monkeypatch, tmp_path, gpus=[("GPU-a1",), ("GPU-a2",), ("GPU-b1",)])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda gpu: gpu[0])
    environ = {} if variable is None else {"CUDA_VISIBLE_DEVICES": variable}
    assert visible_gpus(environ) == expected


@pytest.mark.parametrize(("gpus", "pinned"), [("abcd", [["c"]]), ("a", []), ("", [])])
def test_a_rank_keeps_the_gpu_of_its_local_rank(gpus, pinned, monkeypatch):
    calls = []
    monkeypatch.setattr(os, "environ", OPEN_MPI)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: list(gpus))
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda kept, kind: calls.append(kept))
    tf_devices.pin_gpu(2, len(gpus))
    assert calls == pinned
