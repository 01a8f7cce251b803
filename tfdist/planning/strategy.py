"""Which strategy runs, given the hardware and what the user asked for."""

from __future__ import annotations

from tfdist.errors import HardwareError, InputError, did_you_mean
from tfdist.hardware.description import Hardware, is_cpu
from tfdist.planning.plan import Plan

_AVAILABLE = ("auto", "single", "mirrored")
_RESERVED = ("tpu", "horovod", "multi_worker", "sharded", "pipeline")


def choose_strategy(hardware: Hardware, requested: str) -> Plan:
    _require_available(requested)
    if hardware.processes > 1 and requested == "auto":
        raise HardwareError(
            f"A launcher started {hardware.processes} processes, but this release of tfdist "
            "trains in one, so each would train a model of its own. Run the script without the "
            'launcher, or pass strategy="single" if separate models are what you want.'
        )
    if requested == "mirrored" and not hardware.accelerators:
        raise HardwareError(
            'strategy="mirrored" needs a GPU, and TensorFlow sees none. Use strategy="auto", or '
            "rehearse on the CPU by calling `tfdist.setup(cpu_devices=2)` first."
        )
    if requested == "auto":
        mirrored, reason = len(hardware.accelerators) > 1, f"found {_describe(hardware)}"
    else:
        mirrored, reason = requested == "mirrored", f'strategy="{requested}" was asked for'
    devices = hardware.accelerators if mirrored else (hardware.first_device,)
    return Plan(
        strategy="mirrored" if mirrored else "single",
        backend=hardware.backend,
        replicas=len(devices),
        devices=devices,
        reason=reason,
    )


def _require_available(requested: str) -> None:
    choices = 'Use "auto", "single", "mirrored" or a tf.distribute.MirroredStrategy.'
    if requested in _RESERVED:
        raise HardwareError(f'This release of tfdist has no "{requested}" strategy. {choices}')
    if requested not in _AVAILABLE:
        raise InputError(
            f"Unknown strategy {requested!r}.{did_you_mean(requested, _AVAILABLE)} {choices}"
        )


def _describe(hardware: Hardware) -> str:
    count = len(hardware.accelerators)
    if count == 0:
        return "no accelerator"
    kind = "logical CPU device" if is_cpu(hardware.first_device) else "GPU"
    return f"{count} {kind}{'s' if count > 1 else ''}"
