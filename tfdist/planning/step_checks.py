"""Checks of a model's step against the device that would run it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tfdist.errors import RESTART, Finding
from tfdist.hardware.description import Hardware, kind_of
from tfdist.planning.machine_checks import reinstall_with_xla
from tfdist.planning.plan import Topology

OR_TENSORFLOW = (
    f"Or use TensorFlow, whose models tfdist runs on a TPU too. {RESTART} "
    '`tfdist.setup(backend="tensorflow")`.'
)
NO_COMPRESSION = (
    "On a mesh the compiler exchanges the gradients, in the dtype that it computes them in, so "
    'compression has no effect. For smaller ones, use "mixed_bfloat16".'
)


@dataclass
class DeviceRequirements:
    """What a step needs from its device. Each field names the source: 'layer "lookup"', or 'x'."""

    text: str | None = None
    ragged: str | None = None
    dynamic_shape: str | None = None
    varying_batches: str | None = None
    float16: str | None = None
    eager: str | None = None
    forced_xla: str | None = None
    # The ops that XLA has no kernel for, keyed by the layer or other source that uses them.
    uncompilable: dict[str, list[str]] = field(default_factory=dict)
    # The sources that use such ops only to prepare the batch. For a mesh, the host runs them.
    on_host: list[str] = field(default_factory=list)


def check_step(
    demands: DeviceRequirements, topology: Topology, hardware: Hardware
) -> list[Finding]:
    on_tpu, on_jax = kind_of(topology.devices[0]) == "TPU", topology.backend == "jax"
    if on_jax:
        findings = list(_non_numeric(demands, "JAX", OR_TENSORFLOW))
        return findings + (list(_slow_on_tpu(demands)) if on_tpu else [])
    elsewhere = 'Or train on the CPU, with strategy="single".'
    if topology.bridged and on_tpu:
        return [*_uncompilable(demands, elsewhere), *_slow_on_tpu(demands)]
    if topology.bridged:  # an eager step falls to one device, with a warning
        return [
            mesh_refusal(f"{who} uses {', '.join(ops)}")
            for who, ops in demands.uncompilable.items()
        ]
    if on_tpu:
        findings = list(_non_numeric(demands, "A TPU", elsewhere))
        # Text and ragged tensors bring such ops along, and one fix cures both.
        return (findings or list(_uncompilable(demands, elsewhere))) + list(_slow_on_tpu(demands))
    if demands.forced_xla and not hardware.xla_linked:
        return [forced_xla(demands.forced_xla, hardware)]
    return []


def mesh_refusal(cause: str) -> Finding:
    fix = (
        "Replace that, or move it into the input pipeline. Or do without XLA, which "
        'strategy="single" can, and on GPUs "mirrored" and "pipeline".'
    )
    message = f"A mesh runs only what XLA compiles, and XLA cannot compile this step: {cause}."
    return Finding("mesh-uncompilable", "error", message, fix)


def forced_xla(culprit: str, hardware: Hardware) -> Finding:
    cause = (
        f"{_capital(culprit)} makes Keras use XLA whatever jit_compile says, and this build of "
        f"TensorFlow does not link XLA for {hardware.first_device}. Grouped and channels_first "
        "convolutions, a float16 mean and slice_update do that."
    )
    if hardware.reached == "TPU":
        fix = 'Run on the TPU: pass strategy="auto", and do not use run_eagerly.'
    else:
        fix = f"Replace that layer, or change the build: {reinstall_with_xla(hardware)}"
    return Finding("layer-needs-xla", "error", cause, fix)


def _non_numeric(demands: DeviceRequirements, device: str, elsewhere: str) -> Iterator[Finding]:
    if demands.text:
        cause = f"{device} cannot hold text, which {demands.text} uses."
        fix = "Apply the lookup or vectorization to the data first, and give the model the ids."
        yield Finding("text-tensor", "error", cause, f"{fix} {elsewhere}")
    if demands.ragged:
        cause = f"{device} cannot hold ragged or sparse tensors, which {demands.ragged} uses."
        fix = (
            "Make them dense, as with `ragged.to_tensor(shape=[None, 128])`, and mask the padding."
        )
        yield Finding("ragged-tensor", "error", cause, f"{fix} {elsewhere}")


def _uncompilable(demands: DeviceRequirements, elsewhere: str) -> Iterator[Finding]:
    if demands.eager:
        cause = f"A TPU runs only compiled steps, but {demands.eager}."
        fix = "Compile with `run_eagerly=False`, and call `tf.config.run_functions_eagerly(False)`."
        yield Finding("tpu-eager", "error", cause, f"{fix} {elsewhere}")
    for culprit, ops in demands.uncompilable.items():
        cause = f"{_capital(culprit)} uses {', '.join(ops)}, which XLA cannot compile for a TPU."
        fix = "Move that work into the input pipeline, as in `dataset.map(...)`."
        yield Finding("tpu-uncompilable-op", "error", cause, f"{fix} {elsewhere}")
    if demands.dynamic_shape:
        cause = (
            f"The shape that {demands.dynamic_shape} returns depends on the data's values, but a "
            "TPU needs every shape before it runs."
        )
        fix = "Keep the shape and zero what is not wanted, with `keras.ops.where(mask, x, 0)`."
        yield Finding("tpu-dynamic-shape", "error", cause, f"{fix} {elsewhere}")


def _slow_on_tpu(demands: DeviceRequirements) -> Iterator[Finding]:
    if demands.varying_batches:
        yield varying_shapes(f"{demands.varying_batches} may change its shape from batch to batch")
    if demands.float16:
        cause = f"{_capital(demands.float16)} computes in float16, which a TPU can only emulate."
        fix = 'Call `keras.config.set_dtype_policy("mixed_bfloat16")` before building the model.'
        yield Finding("tpu-float16", "warning", cause, fix)


def varying_shapes(evidence: str) -> Finding:
    cause = f"{evidence}, and each shape is compiled anew."
    fix = "Pad to one length or a few, as in `dataset.padded_batch(64, padded_shapes=...)`."
    return Finding("varying-shapes", "warning", cause, fix)


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
