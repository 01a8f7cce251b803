"""Checks of a launcher's job, and of the Horovod that would run it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from tfdist.errors import RESTART, Finding
from tfdist.hardware.description import Hardware
from tfdist.hardware.horovod import horovod_reaches_devices
from tfdist.planning.strategy import spans_ranks

_REBUILD = "Rebuild it with tfdist's `scripts/install-horovod`"
_LAUNCHERS = {"Open MPI": "mpirun.openmpi", "MPICH": "mpirun.mpich"}
_UNBIND = {
    "Open MPI": "Launch with `mpirun --bind-to none`.",
    "MPICH": "Launch with `mpirun -bind-to none`.",
    "Slurm": "Ask for more cores with `--cpus-per-task`, and pass it to `srun` too.",
}


def check_job(hardware: Hardware, strategy: object = "auto") -> list[Finding]:
    if strategy != "horovod" and (hardware.processes == 1 or not spans_ranks(strategy)):
        return []
    findings = check_horovod(hardware) if strategy in ("auto", "horovod") else []
    if set(hardware.joined) & _ways_to_run(hardware, strategy):
        return [*findings, *_gpus_by_rank(hardware, strategy), *_binding(hardware)]
    if findings and horovod_obstacle(hardware):
        findings = [replace(finding, severity="error") for finding in findings]
        if strategy == "horovod":
            return findings
    return findings + list(_unjoined(hardware, strategy))


def _ways_to_run(hardware: Hardware, strategy: object) -> set[str]:
    """Return the strategies of which `Hardware.joined` must hold one for this `strategy=`."""
    if strategy == "auto":  # on TensorFlow the mesh takes only some models
        return {"mesh"} if hardware.tpu else {"horovod", "multi_worker"}
    if strategy in ("sharded", "tpu"):
        return {"mesh"}
    return {strategy if isinstance(strategy, str) else "multi_worker"}


def check_horovod(hardware: Hardware) -> list[Finding]:
    """Return problems with the installed Horovod, as warnings, since a job can do without it."""
    if hardware.horovod is None or hardware.backend != "tensorflow":
        return []
    if obstacle := horovod_obstacle(hardware):
        return [obstacle]
    if not horovod_reaches_devices(hardware):
        cause = (
            "Horovod was built without NCCL, so it copies gradients through the host's memory, "
            'and strategy="auto" prefers multi_worker.'
        )
        fix = f"{_REBUILD} beside a GPU, or run `pip uninstall horovod`."
        return [Finding("horovod-no-nccl", "warning", cause, fix)]
    return []


def horovod_obstacle(hardware: Hardware) -> Finding | None:
    horovod, builds, launcher = hardware.horovod, hardware.builds, hardware.launcher
    if horovod is None:
        return None
    installed = builds.version(builds.tensorflow or "")
    if horovod.tensorflow is None:
        code, cause = "horovod-broken", "Horovod was built without TensorFlow."
    elif installed and _release(installed) != _release(horovod.tensorflow):
        code = "horovod-tensorflow-mismatch"
        cause = f"Horovod was built against TensorFlow {horovod.tensorflow}, not {installed}."
    elif horovod.mpi is None and launcher != "horovodrun":
        code, cause = "horovod-no-mpi", "Horovod was built without MPI, so mpirun cannot start it."
    elif {horovod.mpi, launcher} == _LAUNCHERS.keys():
        cause = (
            f"Horovod was built for {horovod.mpi}, but {launcher} started this job, so each of "
            "its ranks would take itself for the only one."
        )
        fix = f"Launch with `{_LAUNCHERS[str(horovod.mpi)]}`. Or: {_REBUILD} against {launcher}."
        return Finding("horovod-mpi-mismatch", "warning", cause, fix)
    elif horovod.failure:
        code, cause = "horovod-broken", f"Horovod cannot start: {horovod.failure}."
    else:
        return None
    return Finding(code, "warning", cause, f"{_REBUILD}, or run `pip uninstall horovod`.")


def _unjoined(hardware: Hardware, strategy: object) -> Iterator[Finding]:
    started = f"{hardware.launcher} started {hardware.processes} processes"
    apart = 'To train a separate model in each, pass strategy="single".'
    if hardware.unjoined == "late" and (strategy != "horovod" or hardware.horovod):
        cause = f"{started}, but the backend was in use before this one had joined them."
        yield Finding("setup-too-late", "error", cause, f"{RESTART} `tfdist.setup()`.")
    elif strategy == "horovod" or hardware.processes == 1:
        return  # `choose_strategy` reports what is missing
    elif hardware.unjoined == "alone":
        cause = f"{started}, but MPI sees only this one."
        fix = (
            "Launch with the `mpirun` of the MPI that is installed, or under Slurm with "
            "`srun --mpi=pmix`; or set TF_CONFIG and use no launcher."
        )
        yield Finding("mpi-mismatch", "error", cause, f"{fix} {apart}")
    elif hardware.unjoined:
        cause = f"{started}, but mpi4py, which connects them, does not load: {hardware.unjoined}."
        fix = "Run `pip install mpi4py`."
        if hardware.builds.version("mpi4py"):  # as with Debian's MPICH, whose library it misnames
            fix = (
                "Build it for this MPI: `MPICC=mpicc pip install --force-reinstall --no-binary "
                "mpi4py mpi4py`, with the `mpicc` that belongs to the launcher."
            )
        yield Finding("no-mpi4py", "error", cause, f"{fix} {apart}")


def _gpus_by_rank(hardware: Hardware, strategy: object) -> Iterator[Finding]:
    gpus, ranks = hardware.visible_gpus or len(hardware.gpus), hardware.processes_here
    each = len(hardware.accelerators) if strategy in ("mesh", "sharded") else 1
    if hardware.reached == "GPU" and gpus and gpus != ranks * each:
        effect = "some stay idle" if gpus > ranks else "ranks share one, which NCCL refuses"
        cause = f"On this host the job has {gpus} GPUs for {ranks} ranks, so {effect}."
        fix = f"Start {gpus} ranks on this host, one for each GPU."
        yield Finding("gpus-and-ranks", "warning", cause, fix)


def _binding(hardware: Hardware) -> Iterator[Finding]:
    if count := hardware.binding:
        cause = (
            f"This rank is bound to {count} of its host's cores, which is less than its share, so "
            "its step, its input and its collectives take turns."
        )
        fix = _UNBIND.get(str(hardware.launcher), "Start it with no binding, such as `taskset`'s.")
        yield Finding("rank-bound", "warning", cause, fix)


def _release(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:3]
