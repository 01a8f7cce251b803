"""Which strategy runs, given the hardware and what the user asked for."""

from __future__ import annotations

import json

from tfdist.errors import RESTART, HardwareError, InputError, did_you_mean
from tfdist.hardware.description import Hardware
from tfdist.planning.plan import ACROSS_RANKS, POOLED, Topology
from tfdist.planning.reasons import Reason, Why

_AVAILABLE = ("auto", "single", "mirrored", "tpu", *ACROSS_RANKS, *POOLED)


def spans_ranks(requested: object) -> bool:
    """Whether, under a launcher, this `strategy=` has the ranks train one model together."""
    if isinstance(requested, str):
        return requested in ("auto", "sharded", *ACROSS_RANKS)
    # The class behind `tf.distribute.MultiWorkerMirroredStrategy`.
    return any(kind.__name__ == "CollectiveAllReduceStrategy" for kind in type(requested).__mro__)


def choose_strategy(hardware: Hardware, requested: str | Topology) -> Topology:
    """The topology that the hardware and the request give, before the model is looked at.

    Raises:
        TfdistError: If the strategy is unknown, or cannot run on this hardware.
    """
    if isinstance(requested, Topology):
        return requested
    _require_available(requested)
    if requested in ACROSS_RANKS or (requested == "auto" and hardware.processes > 1):
        return _across_ranks(hardware, requested)
    if requested == "sharded" and hardware.processes > 1:
        return pooled(_across_ranks(hardware, "auto"), requested, Why.ASKED_FOR(requested))
    if requested == "auto":
        several = "mirrored" if len(hardware.accelerators) > 1 else "single"
        strategy = "tpu" if hardware.reached == "TPU" else several
        reason = Why.FOUND(_describe(hardware))
    else:
        _require_devices(hardware, requested)
        strategy, reason = requested, Why.ASKED_FOR(requested)
    devices = (hardware.first_device,) if strategy == "single" else hardware.accelerators
    return Topology(
        strategy=strategy,
        backend=str(hardware.backend),
        replicas=len(devices),
        devices=devices,
        strategy_reasons=(reason,),
    )


def pooled(topology: Topology, strategy: str, reason: Reason) -> Topology:
    """The same devices or ranks, with the model split among them."""
    return Topology(
        strategy=strategy,
        backend=topology.backend,
        replicas=topology.replicas,
        devices=topology.devices,
        link=topology.strategy if topology.strategy in ACROSS_RANKS else topology.link,
        strategy_reasons=(*topology.strategy_reasons, reason),
    )


def on_one_device(topology: Topology, hardware: Hardware, reason: Reason) -> Topology:
    return Topology(
        strategy="single",
        backend=topology.backend,
        replicas=1,
        devices=(hardware.first_device,),
        strategy_reasons=(*topology.strategy_reasons, reason),
    )


def _across_ranks(hardware: Hardware, requested: str) -> Topology:
    count = hardware.processes
    strategy = "horovod" if "horovod" in hardware.joined else "multi_worker"
    reason = Why.LAUNCHED(hardware.launcher, count)
    if requested != "auto":
        strategy, reason = requested, Why.ASKED_FOR(requested)
    if obstacle := _rank_obstacle(hardware, strategy):
        raise HardwareError(obstacle)
    return Topology(
        strategy=strategy,
        backend=str(hardware.backend),
        replicas=count,
        devices=(hardware.first_device,),
        strategy_reasons=(reason,),
    )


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
    cause = "tfdist does not join TPU hosts" if hardware.tpu else f"{strategy} cannot join them"
    return (
        f"{hardware.launcher} started {hardware.processes} processes, but {cause}, so each would "
        'train a model of its own. Use strategy="auto" under mpirun on CPUs or GPUs, run the '
        'script with no launcher, or pass strategy="single" if separate models are what you want.'
    )


def _require_devices(hardware: Hardware, requested: str) -> None:
    if requested == "tpu" and hardware.reached != "TPU":
        raise HardwareError(
            'strategy="tpu" needs a TPU, and the backend reaches none. Use strategy="auto"; '
            "`tfdist doctor` shows what there is."
        )
    if requested == "mirrored" and hardware.first_device not in hardware.accelerators:
        raise HardwareError(
            'strategy="mirrored" needs a GPU, and the backend reaches none. Use strategy="auto", '
            "or rehearse on the CPU by calling `tfdist.setup(cpu_devices=2)` first."
        )
    if requested in POOLED and (obstacle := pooling_obstacle(hardware, requested)):
        raise HardwareError(obstacle)


def pooling_obstacle(hardware: Hardware, strategy: str) -> str | None:
    """Why the devices of this process cannot run "sharded" or "pipeline"."""
    asked = f'strategy="{strategy}"'
    if len(hardware.accelerators) < 2:
        return (
            f"{asked} splits a model over several devices, but tfdist found "
            f'{_describe(hardware)}. Use strategy="auto", or rehearse on the CPU by calling '
            "`tfdist.setup(cpu_devices=2)` first."
        )
    if (hardware.backend, hardware.reached) == ("tensorflow", "TPU"):
        return (
            f"TensorFlow cannot run {asked} on a TPU, but JAX can split a model there. {RESTART} "
            '`tfdist.setup(backend="jax")`, and pass strategy="sharded".'
        )
    if strategy == "pipeline" and hardware.backend != "tensorflow":
        return f'{asked} needs the TensorFlow backend. On JAX, "sharded" splits the weights too.'
    if strategy == "pipeline" and hardware.processes > 1:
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
