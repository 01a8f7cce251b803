"""Checks of the machine and its builds. Each is a function from `Hardware` to findings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tfdist.errors import RESTART, Finding
from tfdist.hardware.description import Hardware

_NAMES = {"tensorflow": "TensorFlow", "jax": "JAX"}


def check_machine(hardware: Hardware, strategy: object = "auto") -> list[Finding]:
    checks = (_unreached_tpu, _unreached_gpu, _rehearsal, _failure, _overwritten, _xla_linkage)
    findings = [finding for check in checks for finding in check(hardware)]
    if strategy == "single" and not hardware.failure:  # asking for one device accepts the CPU
        findings = [
            replace(f, severity="warning") if f.severity == "error" else f for f in findings
        ]
    return findings


def _unreached_tpu(hardware: Hardware) -> Iterator[Finding]:
    tpu = hardware.tpu
    if tpu is None or hardware.reached:
        return
    on_cpu = 'To train on the CPU instead, pass strategy="single".'
    if not tpu.chips:
        cause = "This is a TPU image, but no TPU chip is visible, so training runs on the CPU."
        fix = "Choose the TPU in the notebook's accelerator setting, and restart."
        yield Finding("tpu-missing", "warning", cause, fix)
    elif hardware.hidden_by:
        yield _hidden(hardware, f"the {tpu}")
    elif tpu.holder:
        pid, name = tpu.holder.pid, tpu.holder.name
        cause = f"Process {pid} ({name}) holds the {tpu}, which serves one process at a time."
        fix = f"Let that process finish or run `kill {pid}`, then restart this one. {on_cpu}"
        yield Finding("tpu-held", "error", cause, fix)
    else:
        cause = f"This machine has a {tpu}, but {_build(hardware)} cannot reach it."
        yield Finding("tpu-unreachable", "error", cause, f"{_way_to_tpu(hardware)} {on_cpu}")


def _way_to_tpu(hardware: Hardware) -> str:
    builds = hardware.builds
    if hardware.backend == "jax" and builds.can_reach("tensorflow", "TPU"):
        return f'{RESTART} `tfdist.setup(backend="tensorflow")`.'
    if hardware.backend == "tensorflow" and builds.tensorflow == "tensorflow-tpu":
        return f"Run `pip install {_pinned(hardware, 'tensorflow-tpu')}`, which brings libtpu."
    return 'Run `pip install --upgrade "jax[tpu]"`, by which either backend reaches it; restart.'


def _unreached_gpu(hardware: Hardware) -> Iterator[Finding]:
    if not hardware.gpus or hardware.reached or hardware.failure:
        return
    gpu = hardware.gpus[0]
    if hardware.hidden_by:
        yield _hidden(hardware, f"the {gpu.name}")
    elif not gpu.has_driver:
        cause = "An NVIDIA GPU is present, but its driver does not answer, so it stays idle."
        fix = "Install the driver, so that `nvidia-smi` works; start a container with `--gpus all`."
        yield Finding("gpu-no-driver", "warning", cause, fix)
    else:
        cause = (
            f"This machine has a {gpu.name}, but {_build(hardware)} lacks the CUDA libraries to "
            "reach it, so training runs on the CPU."
        )
        yield Finding("gpu-unreachable", "warning", cause, _way_to_gpu(hardware))


def _way_to_gpu(hardware: Hardware) -> str:
    if hardware.backend == "jax":
        fix = 'Run `pip install --upgrade "jax[cuda12]"`.'
    elif hardware.builds.can_reach("tensorflow", "GPU"):
        fix = f'Run `pip install "{_pinned(hardware, "tensorflow[and-cuda]")}"`.'
    else:
        fix = _reinstall(hardware, "tensorflow[and-cuda]")
    if other := _other_backend(hardware, "GPU"):
        return f'{RESTART} `tfdist.setup(backend="{other}")`. Or: {fix}'
    return fix


def _hidden(hardware: Hardware, accelerator: str) -> Finding:
    setting = str(hardware.hidden_by)
    cause = f"{setting} hides {accelerator}, so training runs on the CPU."
    undo = f"run `unset {setting}`" if setting.isupper() else "remove that call"
    return Finding("accelerator-hidden", "warning", cause, f"To use it, {undo} and restart.")


def _rehearsal(hardware: Hardware) -> Iterator[Finding]:
    if hardware.reached == "CPU" and hardware.present:
        cause = f"Logical CPU devices stand in for the {hardware.present}, which stays idle."
        fix = "To use it, call `tfdist.setup()` without cpu_devices."
        yield Finding("accelerator-hidden", "warning", cause, fix)


def _failure(hardware: Hardware) -> Iterator[Finding]:
    if hardware.failure:
        cause = f"JAX cannot start its devices: {hardware.failure.rstrip('.')}."
        extra = {"TPU": "[tpu]", "GPU": "[cuda12]", None: ""}[hardware.present]
        fix = f'Run `pip install --upgrade "jax{extra}"`, or set JAX_PLATFORMS=cpu for the CPU.'
        yield Finding("backend-broken", "error", cause, fix)


def _overwritten(hardware: Hardware) -> Iterator[Finding]:
    owner, *others = hardware.builds.tensorflows or [""]
    if others and hardware.backend == "tensorflow":
        cause = (
            f"{owner} was installed over {' and '.join(others)}. They share one folder, which now "
            "holds files of each."
        )
        wanted = {"TPU": "tensorflow-tpu", "GPU": "tensorflow[and-cuda]", None: owner}
        fix = _reinstall(hardware, wanted[hardware.present])
        yield Finding("several-tensorflows", "warning", cause, fix)


def _xla_linkage(hardware: Hardware) -> Iterator[Finding]:
    if hardware.backend == "tensorflow" and not hardware.xla_linked:
        device, on_tpu = hardware.first_device, hardware.reached == "TPU"
        cause = (
            f"{_build(hardware)} does not link XLA for {device}, so stock Keras fails there when "
            f"jit_compile is on. tfdist trains {'on the TPU' if on_tpu else 'without XLA'}."
        )
        fix = "None is needed." if hardware.tpu else reinstall_with_xla(hardware)
        yield Finding("xla-not-linked", "info", cause, fix)


def reinstall_with_xla(hardware: Hardware) -> str:
    return _reinstall(hardware, "tensorflow[and-cuda]" if hardware.gpus else "tensorflow")


def _reinstall(hardware: Hardware, package: str) -> str:
    installed = " ".join(hardware.builds.tensorflows) or "tensorflow"
    return f'Run `pip uninstall -y {installed} && pip install "{_pinned(hardware, package)}"`.'


def _pinned(hardware: Hardware, package: str) -> str:
    builds = hardware.builds
    version = builds.version(package) or builds.version(builds.tensorflow or "")
    return f"{package}=={version}" if version and "dev" not in version else package


def _other_backend(hardware: Hardware, kind: str) -> str | None:
    others = (backend for backend in _NAMES if backend != hardware.backend)
    return next((other for other in others if hardware.builds.can_reach(other, kind)), None)


def _build(hardware: Hardware) -> str:
    package = hardware.builds.tensorflow if hardware.backend == "tensorflow" else hardware.backend
    name = _NAMES[str(hardware.backend)]
    version = hardware.builds.version(package or "")
    return f"Keras's {name} backend" + (f" ({package} {version})" if version else "")
