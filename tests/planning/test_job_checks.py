"""Jobs and Horovod builds that need not be here."""

from dataclasses import replace

import pytest

from tests.machines import write
from tfdist import TfdistError
from tfdist.hardware.description import Builds, Gpu, Hardware, Horovod
from tfdist.hardware.horovod import find_horovod
from tfdist.planning.job_checks import check_job
from tfdist.planning.strategy import choose_strategy

GOOD = Horovod("2.20.0", "Open MPI", nccl=True)
JOB = Hardware(
    "tensorflow",
    ("GPU:0",),
    gpus=(Gpu("V100"),) * 4,
    launcher="Open MPI",
    processes=8,
    processes_here=4,
    joined=("multi_worker", "horovod"),
    horovod=GOOD,
    builds=Builds((("tensorflow", "2.20.0"),), ("tensorflow",)),
)
WITHOUT = replace(JOB, joined=("multi_worker",))


def codes(hardware, strategy="auto"):
    return [(finding.code, finding.severity) for finding in check_job(hardware, strategy)]


@pytest.mark.parametrize(
    ("hardware", "requested", "strategy"),
    [
        (JOB, "auto", "horovod"),
        (JOB, "multi_worker", "multi_worker"),
        (replace(WITHOUT, horovod=None), "auto", "multi_worker"),
        (replace(WITHOUT, backend="jax"), "auto", "multi_worker"),
    ],
)
def test_a_sound_job_has_a_replica_for_each_rank_and_no_findings(hardware, requested, strategy):
    plan = choose_strategy(hardware, requested)
    assert (plan.strategy, plan.replicas, plan.devices) == (strategy, 8, ("GPU:0",))
    assert codes(hardware, requested) == []


@pytest.mark.parametrize(
    ("horovod", "code"),
    [
        (replace(GOOD, tensorflow="2.22.0"), "horovod-tensorflow-mismatch"),
        (replace(GOOD, mpi=None), "horovod-no-mpi"),
        (replace(GOOD, mpi="MPICH"), "horovod-mpi-mismatch"),
        (replace(GOOD, failure="undefined symbol"), "horovod-broken"),
        (Horovod(), "horovod-broken"),
    ],
)
def test_an_unusable_horovod_is_an_error_only_where_nothing_else_can_run(horovod, code):
    hardware = replace(WITHOUT, horovod=horovod)
    assert codes(hardware) == [(code, "warning")]
    assert codes(hardware, "horovod") == [(code, "error")]
    assert codes(hardware, "multi_worker") == codes(hardware, "single") == []
    stranded = replace(hardware, joined=(), unjoined="ImportError()")
    assert codes(stranded) == [(code, "error"), ("no-mpi4py", "error")]
    assert "install-horovod" in check_job(hardware)[0].fix


@pytest.mark.parametrize("strategy", ["mesh", "sharded"])
def test_a_mesh_needs_only_its_own_cluster(strategy):
    late = replace(JOB, joined=("mesh",), unjoined="late", horovod=None)
    assert codes(late, strategy) == []
    assert codes(late) == [("setup-too-late", "error")]


def test_auto_avoids_a_horovod_that_copies_through_the_host():
    without_nccl = replace(JOB, horovod=replace(GOOD, nccl=False))
    assert choose_strategy(without_nccl, "auto").strategy == "multi_worker"
    assert choose_strategy(replace(without_nccl, accelerators=()), "auto").strategy == "horovod"


def test_advice_counts_only_the_gpus_that_the_job_can_see():
    assert codes(replace(JOB, processes_here=2, visible_gpus=2)) == []
    (finding,) = check_job(replace(JOB, visible_gpus=2))
    assert "NCCL refuses" in str(finding) and "Start 2 ranks" in finding.fix


def test_a_mesh_uses_all_of_a_ranks_gpus():
    two_each = replace(JOB, accelerators=("GPU:0", "GPU:1"), processes_here=2)
    two_each = replace(two_each, joined=(*JOB.joined, "mesh"))
    assert codes(two_each, "mesh") == []
    assert codes(two_each) == [("gpus-and-ranks", "warning")]


@pytest.mark.parametrize(
    ("launcher", "fix"),
    [("Open MPI", "--bind-to none"), ("Slurm", "--cpus-per-task"), ("TF_CONFIG", "taskset")],
)
def test_a_bound_rank_is_told_its_launchers_fix(launcher, fix):
    (finding,) = check_job(replace(JOB, launcher=launcher, binding=1))
    assert (finding.code, finding.severity) == ("rank-bound", "warning") and fix in finding.fix


def test_what_wastes_gpus_is_warned_of():
    assert codes(replace(JOB, horovod=replace(GOOD, nccl=False))) == [
        ("horovod-no-nccl", "warning")
    ]
    assert codes(replace(JOB, processes_here=1)) == [("gpus-and-ranks", "warning")]


@pytest.mark.parametrize(
    ("hardware", "message"),
    [
        (replace(WITHOUT, horovod=None), "not installed"),
        (replace(WITHOUT, backend="jax"), "backend"),
    ],
)
def test_horovod_by_name_is_an_error_where_there_is_none(hardware, message):
    with pytest.raises(TfdistError, match=message):
        choose_strategy(hardware, "horovod")


@pytest.mark.parametrize(
    ("library", "expected"),
    [
        ("libmpi_cxx.so.40\0libmpi.so.40\0ncclAllReduce", GOOD),
        ("libmpich.so.12", Horovod("2.20.0", "MPICH")),
        ("gloo", Horovod("2.20.0")),
    ],
)
def test_a_build_is_read_from_its_files(library, expected, tmp_path):
    write(tmp_path / "horovod/__init__.py")
    write(tmp_path / "horovod/metadata.json", '{"tensorflow": "2.20.0"}')
    write(tmp_path / "horovod/tensorflow/mpi_lib.so", library)
    assert find_horovod((str(tmp_path),)) == expected
