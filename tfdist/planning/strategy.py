"""Which strategy runs, given the hardware and what the user asked for."""

from __future__ import annotations

import json
from dataclasses import replace

from tfdist.errors import RESTART, HardwareError, InputError, did_you_mean
from tfdist.hardware.description import Hardware, MeshObstacle
from tfdist.hardware.horovod import horovod_reaches_devices
from tfdist.planning.plan import ACROSS_RANKS, POOLED, Topology
from tfdist.planning.reasons import Reason, Why

_AVAILABLE = ("auto", "single", "mirrored", "tpu", "mesh", *ACROSS_RANKS, *POOLED)
_MESH_OBSTACLES: dict[MeshObstacle, str] = {
    "no JAX": 'JAX is not installed. Run `pip install jax`, or beside a GPU `"jax[cuda12]"`.',
    "no CUDA": 'JAX lacks its CUDA plugin. Run `pip install --upgrade "jax[cuda12]"`.',
    "no XLA": "this build of TensorFlow does not link XLA for the host. Install `tensorflow-cpu`.",
    "GPU memory taken": f"TensorFlow has taken the GPUs' memory. {RESTART} `tfdist.setup()`.",
    "TPU taken": (
        "TensorFlow holds the TPU. Run `pip uninstall -y tensorflow-tpu && pip install "
        'tensorflow-cpu "jax[tpu]"`, and restart.'
    ),
}


def spans_ranks(requested: object) -> bool:
    """Return whether, under a launcher, this `strategy=` has all ranks train one model together."""
    if isinstance(requested, str):
        return requested in ("auto", "tpu", "mesh", "sharded", *ACROSS_RANKS)
    # The class behind `tf.distribute.MultiWorkerMirroredStrategy`.
    return any(kind.__name__ == "CollectiveAllReduceStrategy" for kind in type(requested).__mro__)


def choose_strategy(hardware: Hardware, requested: str | Topology) -> Topology:
    """Return the topology for the hardware and the requested strategy, ignoring the model.

    Raises:
        TfdistError: If the strategy is unknown, or cannot run on this hardware.
    """
    if isinstance(requested, Topology):
        return requested
    _require_available(requested)
    if requested != "auto":
        strategy, reason = requested, Why.ASKED_FOR(requested)
    elif hardware.processes > 1:
        strategy, reason = _for_ranks(hardware), Why.LAUNCHED(hardware.launcher, hardware.processes)
    else:
        several = "mirrored" if len(hardware.accelerators) > 1 else "single"
        strategy = "tpu" if hardware.reached == "TPU" else several
        reason = Why.FOUND(_describe(hardware))
    if obstacle := strategy_obstacle(hardware, strategy):
        raise HardwareError(obstacle)
    return _topology(hardware, strategy, (reason,))


def one_device_each(hardware: Hardware) -> list[Topology]:
    """Return a topology for each device or CPU core on which this process can train a model."""
    reasons = (Why.ONE_OF_MANY(),)
    alone = _topology(hardware, "tpu" if hardware.reached == "TPU" else "single", reasons)
    if not hardware.accelerators:
        return [alone] * (hardware.binding or max(1, hardware.cpus // hardware.processes_here))
    if hardware.reached == "TPU" and not alone.on_mesh:  # TPUStrategy takes all the cores at once
        return [alone]
    return [replace(alone, devices=(device,), replicas=1) for device in hardware.accelerators]


def with_strategy(
    topology: Topology, hardware: Hardware, strategy: str, reason: Reason
) -> Topology:
    """Return the topology of another strategy, with `reason` added to the earlier reasons."""
    return _topology(hardware, strategy, (*topology.strategy_reasons, reason))


def strategy_obstacle(hardware: Hardware, strategy: str) -> str | None:
    """Say why this hardware cannot run a strategy, and what to do, or return None if it can."""
    if strategy in ACROSS_RANKS:
        return _rank_obstacle(hardware, strategy)
    if obstacle := _device_obstacle(hardware, strategy):
        return obstacle
    if _is_bridged(hardware, strategy) and hardware.mesh_obstacle:
        cause = _MESH_OBSTACLES[hardware.mesh_obstacle]
        return f'strategy="{strategy}" runs on JAX\'s runtime, but {cause}'
    if hardware.processes > 1 and spans_ranks(strategy):
        return _rank_obstacle(hardware, "mesh" if _is_meshed(hardware, strategy) else strategy)
    return None


def _topology(hardware: Hardware, strategy: str, reasons: tuple[Reason, ...]) -> Topology:
    takes_all = hardware.accelerators and strategy not in ("single", *ACROSS_RANKS)
    devices = hardware.accelerators if takes_all else (hardware.first_device,)
    return Topology(
        strategy=strategy,
        backend=str(hardware.backend),
        replicas=len(devices) * (hardware.processes if spans_ranks(strategy) else 1),
        devices=devices,
        bridged=_is_bridged(hardware, strategy),
        strategy_reasons=reasons,
    )


def _is_meshed(hardware: Hardware, strategy: str) -> bool:
    through_jax = hardware.reached == "TPU" and not hardware.mesh_obstacle
    return strategy in ("mesh", "sharded") or (through_jax and strategy == "tpu")


def _is_bridged(hardware: Hardware, strategy: str) -> bool:
    return hardware.backend == "tensorflow" and _is_meshed(hardware, strategy)


def _for_ranks(hardware: Hardware) -> str:
    if hardware.reached == "TPU":
        return "tpu"
    is_best = horovod_reaches_devices(hardware) or "multi_worker" not in hardware.joined
    return "horovod" if "horovod" in hardware.joined and is_best else "multi_worker"


def _rank_obstacle(hardware: Hardware, strategy: str) -> str | None:
    if hardware.launcher is None and hardware.processes == 1:
        return (
            f'strategy="{strategy}" needs a launcher, and none started this process. Run '
            '`mpirun -np 2 python train.py`, or use strategy="auto".'
        )
    if strategy == "horovod" and hardware.backend != "tensorflow":
        return 'Horovod needs the TensorFlow backend. Use strategy="auto" or "multi_worker".'
    if strategy == "horovod" and hardware.horovod is None:
        return (
            'strategy="horovod" needs Horovod, which is not installed. Run tfdist\'s '
            '`scripts/install-horovod`, or use strategy="auto".'
        )
    if strategy in hardware.joined or hardware.processes == 1:
        return None
    cause = f"{strategy} cannot join them"
    if hardware.tpu:
        cause = 'only JAX, and with it strategy "tpu", joins the hosts of a TPU'
    return (
        f"{hardware.launcher} started {hardware.processes} processes, but {cause}, so each would "
        'train a model of its own. Use strategy="auto" under mpirun, run the '
        'script with no launcher, or pass strategy="single" if separate models are what you want.'
    )


def _device_obstacle(hardware: Hardware, strategy: str) -> str | None:
    asked, count = f'strategy="{strategy}"', len(hardware.accelerators)
    rehearse = 'Use strategy="auto", or rehearse on the CPU by calling '
    rehearse += "`tfdist.setup(cpu_devices=2)` first."
    if strategy == "tpu" and hardware.reached != "TPU":
        return (
            f'{asked} needs a TPU, and the backend reaches none. Use strategy="auto"; '
            "`tfdist doctor` shows what there is."
        )
    if strategy == "mirrored" and hardware.first_device not in hardware.accelerators:
        return f"{asked} needs a GPU, and the backend reaches none. {rehearse}"
    if strategy in POOLED and count < 2 and (strategy == "pipeline" or hardware.processes == 1):
        found = _describe(hardware)
        return f"{asked} splits a model over several devices, but tfdist found {found}. {rehearse}"
    if strategy != "pipeline":
        return None
    if hardware.backend != "tensorflow":
        return f'{asked} needs the TensorFlow backend. On JAX, "sharded" splits the weights too.'
    if hardware.reached == "TPU":
        return f'{asked} cannot run on a TPU. There, "sharded" splits the weights.'
    if hardware.processes > 1:
        return (
            f"{asked} joins the devices of one process, but {hardware.launcher} started "
            f'{hardware.processes}. Run the script with no launcher, or pass strategy="sharded".'
        )
    return None


def _require_available(requested: str) -> None:
    choices = f"Use {', '.join(map(json.dumps, _AVAILABLE))} or a tf.distribute.Strategy."
    if requested not in _AVAILABLE:
        raise InputError(
            f"Unknown strategy {requested!r}.{did_you_mean(requested, _AVAILABLE)} {choices}"
        )


def _describe(hardware: Hardware) -> str:
    count = len(hardware.accelerators)
    if count == 0:
        return f"a {hardware.present}, but cannot use it" if hardware.present else "no accelerator"
    kind = {"CPU": "logical CPU device", "TPU": "TPU core"}.get(str(hardware.reached), "GPU")
    return f"{count} {kind}{'s' if count > 1 else ''}"
