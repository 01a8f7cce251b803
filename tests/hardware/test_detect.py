"""Each machine is recognised from its files, and gets the backend and strategy that suit it."""

import os
import socket
from dataclasses import replace

import pytest

import tfdist
from tests import machines
from tests.machines import MACHINES, P100, T4, V100, add_pci, add_process, install
from tfdist.hardware.builds import find_builds
from tfdist.hardware.description import Gpu, Process, Tpu
from tfdist.hardware.detect import describe_machine
from tfdist.hardware.launcher import current_job
from tfdist.planning.backend import choose_backend
from tfdist.planning.machine_checks import check_machine
from tfdist.planning.strategy import choose_strategy


@pytest.fixture
def describe(monkeypatch, tmp_path):
    def describe(**machine):
        machines.become(monkeypatch, tmp_path, **machine)
        monkeypatch.delattr(socket, "socket")  # nothing may ask the network
        return describe_machine()

    return describe


@pytest.mark.parametrize(
    ("name", "gpus", "tpu", "notebook", "backend", "devices", "strategy"),
    [
        ("laptop", (), None, None, "tensorflow", 0, "single"),
        ("kaggle-t4x2", (Gpu(*T4),) * 2, None, "Kaggle", "tensorflow", 2, "mirrored"),
        ("kaggle-p100", (Gpu(*P100),), None, "Kaggle", "tensorflow", 1, "single"),
        ("kaggle-tpu-v3-8", (), Tpu("v3", 4), "Kaggle", "jax", 8, "tpu"),
        ("kaggle-tpu-v5e-8", (), Tpu("v5e", 8), "Kaggle", "jax", 8, "tpu"),
        ("colab-tpu", (), Tpu("v6e", 1), "Colab", "jax", 1, "tpu"),
        ("tpu-vm", (), Tpu("v4", 4), None, "tensorflow", 4, "tpu"),
    ],
)
def test_a_machine_is_recognised(describe, name, gpus, tpu, notebook, backend, devices, strategy):
    machine = describe(**MACHINES[name])
    assert (machine.gpus, machine.tpu, machine.notebook) == (gpus, tpu, notebook)
    assert dict(machine.builds.versions) == MACHINES[name]["packages"]
    assert choose_backend(machine) == backend

    reached = tuple(f"{machine.present}:{index}" for index in range(devices))
    hardware = replace(machine, backend=backend, accelerators=reached)
    assert check_machine(hardware) == []
    plan = choose_strategy(hardware, "auto")
    assert (plan.strategy, plan.replicas) == (strategy, max(1, devices))
    assert hash(hardware) == hash(replace(hardware))


def test_a_server_under_mpirun_is_recognised(describe):
    machine = describe(**MACHINES["4xV100"])
    assert machine.gpus == (Gpu(*V100, link="NVLink"),) * 4
    assert (machine.launcher, machine.processes) == ("Open MPI", 4)
    assert machine.builds.version("horovod") == "0.28.1"
    assert 1 <= machine.cpus <= os.cpu_count()


@pytest.mark.parametrize(
    ("chip", "generation"),
    [
        ({"device": "0x0027", "subsystem_device": "0x004e"}, "v2"),
        ({"device": "0x0027"}, "v2/v3"),
        ({"device": "0x0062"}, "v5p"),
    ],
)
def test_a_tpus_generation_is_read_from_its_pci_ids(describe, chip, generation):
    assert describe(chips=[chip]).tpu == Tpu(generation, 1)


def test_two_functions_at_one_address_are_one_chip(describe, tmp_path):
    add_pci(tmp_path, "0000:00:04.1", vendor="0x1ae0", device="0x0076")
    assert describe(chips=[{"device": "0x0076"}]).tpu == Tpu("7x", 1)


def test_a_sandbox_that_hides_the_bus_still_shows_its_tpu(describe, tmp_path):
    machines.write(tmp_path / "dev/accel0")
    assert describe().tpu == Tpu(None, 1)


def test_other_accelerators_and_vfio_devices_are_no_tpu(describe, tmp_path):
    machines.write(tmp_path / "dev/accel/accel0")
    machines.write(tmp_path / "dev/vfio/0")
    assert describe().tpu is None


@pytest.mark.parametrize(
    ("name", "file"), [("kaggle-tpu-v3-8", "/dev/accel2"), ("colab-tpu", "/dev/vfio/0")]
)
def test_the_process_that_holds_the_tpu_is_found_unless_it_is_this(describe, tmp_path, name, file):
    add_process(tmp_path, os.getpid() + 1, "/dev/null", "/dev/vfio/vfio")
    add_process(tmp_path, os.getpid() + 2, "/dev/null", file)
    assert describe(**MACHINES[name]).tpu.holder == Process(os.getpid() + 2, "python3")
    add_process(tmp_path, os.getpid(), file)
    assert describe_machine().tpu.holder is None


def test_a_gpu_without_a_driver_is_seen_on_the_bus(describe, tmp_path):
    add_pci(tmp_path, "0000:01:00.0", vendor="0x10de", **{"class": "0x030200"})
    add_pci(tmp_path, "0000:01:00.1", vendor="0x10de", **{"class": "0x040300"})
    assert describe().gpus == (Gpu("NVIDIA GPU", has_driver=False),)


@pytest.mark.parametrize("order", [1, -1])
def test_the_tensorflow_that_was_installed_last_owns_the_files(tmp_path, order):
    builds = [("tensorflow-tpu", 10), ("tensorflow-cpu", 20)][::order]
    for name, size in builds:
        install(tmp_path, name, "2.20.0", size)
    assert find_builds((str(tmp_path),)).tensorflows == (builds[1][0], builds[0][0])


def test_a_tensorflow_under_an_unknown_name_still_counts(tmp_path):
    machines.write(tmp_path / "tensorflow/__init__.py")
    assert find_builds((str(tmp_path),)).backends == ("tensorflow",)


def test_a_tensorflow_further_down_the_path_is_not_installed_over(tmp_path):
    install(tmp_path / "venv", "tensorflow-cpu", "2.20.0", 10)
    install(tmp_path / "system", "tensorflow", "2.22.0", 20)
    path = (str(tmp_path / "venv"), str(tmp_path / "system"))
    assert find_builds(path).tensorflows == ("tensorflow-cpu",)


@pytest.mark.parametrize(
    ("environ", "job"),
    [
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2, "MPICH")),
        ({"HOROVOD_RANK": "0", "HOROVOD_SIZE": "3"}, (0, 3, "horovodrun")),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}, (3, 4, "Slurm")),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1, None)),
        (
            {
                "TF_CONFIG": {
                    "cluster": {"chief": ["a:1"], "worker": ["b:1", "c:1"]},
                    "task": {"type": "worker", "index": 1},
                }
            },
            (2, 3, "TF_CONFIG"),
        ),
    ],
)
def test_the_launcher_is_recognised(describe, environ, job):
    describe(environ=environ)
    assert current_job() == job


def test_a_tf_config_that_is_not_json_is_refused(describe):
    with pytest.raises(tfdist.TfdistError, match="TF_CONFIG cannot be read"):
        describe(environ={"TF_CONFIG": "{'cluster': 1}"})
