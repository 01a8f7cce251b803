"""One script trains one model under every launcher, or says why it cannot. For TensorFlow."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.launch.jobs import by_hand, mpirun, start, training, wait


def test_horovodrun_trains_on_horovod_and_only_the_chief_prints():
    job = mpirun(training(), launcher=str(Path(sys.executable).with_name("horovodrun")))
    assert (job.status, job.results) == (0, ["horovod 2 True"] * 2), job.output
    assert job.output.count("tfdist: horovod on 2 ranks") == job.output.count("Epoch 3/3") == 1


@pytest.mark.beyond_core
def test_mpich_with_a_horovod_for_open_mpi_trains_on_multi_worker_and_says_why(tmp_path):
    # mpi4py's wheel knows MPICH's library by another name than Debian gives it.
    (tmp_path / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    job = mpirun(training(), "mpirun.mpich", LD_LIBRARY_PATH=str(tmp_path), UCX_TLS="self,sm")
    assert (job.status, job.results) == (0, ["multi_worker 2 True"] * 2), job.output
    assert job.output.count("[horovod-mpi-mismatch]") == 1 and "mpirun.openmpi" in job.output


@pytest.mark.beyond_core
def test_a_horovod_for_another_tensorflow_is_a_finding(tmp_path):
    copy = Path(shutil.copytree(Path(find_spec("horovod").origin).parent, tmp_path / "horovod"))
    (copy / "metadata.json").write_text(json.dumps({"tensorflow": "2.16.1"}))
    job = mpirun(training(strategy="horovod"), PYTHONPATH=str(tmp_path))
    assert job.status and not job.results
    assert "TensorFlow 2.16.1" in job.output and "scripts/install-horovod" in job.output


@pytest.mark.beyond_core
def test_horovod_needs_neither_mpi4py_nor_setup_on_a_cpu(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError")
    job = mpirun(training(), PYTHONPATH=str(tmp_path), LATE="1")
    assert (job.status, job.results) == (0, ["horovod 2 True"] * 2), job.output


@pytest.mark.beyond_core
def test_multi_worker_without_setup_names_the_fix():
    job = mpirun(training(strategy="multi_worker"), LATE="1")
    assert job.status and "`tfdist.setup()`. [setup-too-late]" in job.output


def test_ranks_that_mpi_does_not_connect_never_train_apart():
    as_srun = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    job = wait(start(training(), **as_srun))
    assert job.status and not job.results
    assert "srun --mpi=pmix" in job.output and "sees 1 of the 2 processes" in job.output


@pytest.mark.parametrize("first", ["", "tfdist.setup()"])
@pytest.mark.beyond_core
def test_a_script_with_its_own_multi_worker_strategy_runs(first):
    script = f"""if True:
        import sys, tensorflow as tf, tfdist
        {first}
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        from tests.launch.train import build, data
        with strategy.scope():
            model = build()
        plan = tfdist.fit(model, *data(), strategy=strategy).plan
        print("result:", plan.strategy, plan.replicas, True, model.get_weights()[0].sum())
    """
    chief, worker = by_hand([sys.executable, "-c", script], LATE="1")
    assert chief.results == ["multi_worker 2 True"], chief.output
    assert chief.output.split("result:")[1].split()[3] in worker.output


@pytest.fixture
def two_hosts():
    """Network namespaces, joined by a cable and to nothing else. Making them takes root."""
    names = [f"tfdist{os.getpid()}{side}" for side in "ab"]

    def ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True)

    for name in names:
        ip(f"netns add {name}")
    try:
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, start=1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            ip(f"netns delete {name}")


@pytest.mark.beyond_core
def test_tf_config_across_two_network_namespaces(two_hosts):
    ranks = by_hand(training(), ["10.77.0.1:2222", "10.77.0.2:2222"], two_hosts)
    assert [(rank.status, *rank.results) for rank in ranks] == [(0, "multi_worker 2 True")] * 2
    assert [rank.listens for rank in ranks] == [[["10.77.0.1"]], [["10.77.0.2"]]]


@pytest.mark.parametrize("name", ["localhost", "10.77.0.9"], ids=["loopback", "a router's"])
@pytest.mark.beyond_core
def test_a_host_whose_name_hides_its_address_listens_on_the_route_to_the_others(two_hosts, name):
    code = f"from tfdist.cluster.addresses import *; print(job_ip({name!r}, ['10.77.0.2']))"
    assert wait(start([*two_hosts[0], sys.executable, "-c", code])).output == "10.77.0.1\n"


def test_mpirun_across_two_network_namespaces(two_hosts, tmp_path):
    first, second = two_hosts
    ssh = tmp_path / "to-second"
    ssh.write_text(
        f"#!/bin/sh\nshift\nexec {' '.join(second)} env TFDIST_HOST=10.77.0.2 "
        'unshare --uts sh -c "hostname second; $*"\n'
    )
    ssh.chmod(0o755)
    settings = {"plm_rsh_agent": str(ssh), "btl": "self,tcp", "oob_tcp_if_include": "cable"}
    settings |= {"hwloc_base_binding_policy": "none"}
    environment = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
    command = [*first, "mpirun.openmpi", "-H", "10.77.0.1,10.77.0.2", *training()]
    job = wait(start(command, TFDIST_HOST="10.77.0.1", **environment))
    assert (job.status, job.results) == (0, ["horovod 2 True"] * 2), job.output


@pytest.mark.beyond_core
def test_the_example_in_the_manual_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "mpirun.md").read_text(encoding="utf-8")
    example = page.partition("```python\n")[2].partition("```")[0]
    code = f"import os; os.chdir({str(tmp_path)!r})\n{example}"
    job = mpirun([sys.executable, "-c", code])
    assert job.status == 0 and "tfdist: horovod on 2 ranks" in job.output, job.output
    assert [path.name for path in tmp_path.iterdir()] == ["model.keras"]
