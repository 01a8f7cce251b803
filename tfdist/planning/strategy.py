"""Which strategy runs, given the hardware and what the user asked for."""

from __future__ import annotations

from tfdist.errors import HardwareError, InputError, did_you_mean
from tfdist.hardware.description import Hardware
from tfdist.planning.plan import Plan

_AVAILABLE = ("auto", "single", "mirrored", "tpu")
_RESERVED = ("horovod", "multi_worker", "sharded", "pipeline")


def choose_strategy(hardware: Hardware, requested: str) -> Plan:
    _require_available(requested)
    if hardware.processes > 1 and requested == "auto":
        raise HardwareError(
            f"A launcher started {hardware.processes} processes, but this release of tfdist "
            "trains in one, so each would train a model of its own. Run the script without the "
            'launcher, or pass strategy="single" if separate models are what you want.'
        )
    if requested == "auto":
        several = "mirrored" if len(hardware.accelerators) > 1 else "single"
        strategy = "tpu" if hardware.reached == "TPU" else several
        reason = f"found {_describe(hardware)}"
    else:
        _require_devices(hardware, requested)
        strategy, reason = requested, f'strategy="{requested}" was asked for'
    devices = (hardware.first_device,) if strategy == "single" else hardware.accelerators
    return Plan(
        strategy=strategy,
        backend=str(hardware.backend),
        replicas=len(devices),
        devices=devices,
        reason=reason,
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


def _require_available(requested: str) -> None:
    choices = 'Use "auto", "single", "mirrored", "tpu" or a tf.distribute.Strategy.'
    if requested in _RESERVED:
        raise HardwareError(f'This release of tfdist has no "{requested}" strategy. {choices}')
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
