"""What is found wrong with a machine, and the fix that is offered."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import tfdist
from tests.machines import T4
from tfdist.hardware.description import Builds, Gpu, Hardware, Process, Tpu
from tfdist.planning.backend import choose_backend
from tfdist.planning.machine_checks import check_machine


def builds(*names):
    tensorflows = tuple(name for name in names if name.startswith("tensorflow"))
    return Builds(tuple((name, "2.20.0") for name in names), tensorflows)


def tpu(*names, backend="tensorflow", **more):
    return Hardware(backend, **{"tpu": Tpu("v3", 4), "builds": builds(*names), **more})


def gpu(*names, backend="tensorflow", **more):
    return Hardware(backend, **{"gpus": (Gpu(*T4),), "builds": builds(*names), **more})


HELD = Tpu("v3", 4, Process(42, "python3"))
TROUBLES = [
    (tpu("tensorflow-tpu", "libtpu", backend="jax"), "error tpu-unreachable", '="tensorflow")'),
    (tpu("tensorflow-cpu"), "error tpu-unreachable", 'pip install --upgrade "jax[tpu]"'),
    (tpu("tensorflow-tpu"), "error tpu-unreachable", "pip install tensorflow-tpu==2.20.0"),
    (tpu("jax", backend="jax"), "error tpu-unreachable", '"jax[tpu]"'),
    (tpu("jax", "libtpu", backend="jax", tpu=HELD), "error tpu-held", "kill 42"),
    (tpu("tensorflow", tpu=Tpu(None, 0)), "warning tpu-missing", "accelerator setting"),
    (
        tpu("jax", "libtpu", backend="jax", hidden_by="JAX_PLATFORMS"),
        "warning accelerator-hidden",
        "unset JAX_PLATFORMS",
    ),
    (gpu("tensorflow"), "warning gpu-unreachable", 'pip install "tensorflow[and-cuda]==2.20.0"'),
    (gpu("tensorflow-cpu"), "warning gpu-unreachable", "pip uninstall -y tensorflow-cpu &&"),
    (
        gpu("tensorflow-cpu", "jax", "jax-cuda12-plugin"),
        "warning gpu-unreachable",
        'setup(backend="jax")',
    ),
    (gpu("jax", backend="jax"), "warning gpu-unreachable", '"jax[cuda12]"'),
    (gpu("tensorflow", gpus=(Gpu("", has_driver=False),)), "warning gpu-no-driver", "nvidia-smi"),
    (
        gpu("tensorflow", hidden_by="CUDA_VISIBLE_DEVICES"),
        "warning accelerator-hidden",
        "unset CUDA_VISIBLE_DEVICES",
    ),
    (gpu("tensorflow", accelerators=("CPU:0",)), "warning accelerator-hidden", "cpu_devices"),
    (gpu("jax", backend="jax", failure="no cuDNN"), "error backend-broken", '"jax[cuda12]"'),
    (
        Hardware("tensorflow", builds=builds("tensorflow-cpu", "tensorflow-tpu")),
        "warning several-tensorflows",
        'uninstall -y tensorflow-cpu tensorflow-tpu && pip install "tensorflow-cpu==2.20.0"',
    ),
    (
        tpu("tensorflow-tpu", "libtpu", accelerators=("TPU:0",), xla_linked=False),
        "info xla-not-linked",
        "None is needed",
    ),
]


@pytest.mark.parametrize(("hardware", "kind", "fix"), TROUBLES)
def test_a_trouble_has_its_code_and_its_fix(hardware, kind, fix):
    (finding,) = check_machine(hardware)
    assert f"{finding.severity} {finding.code}" == kind
    assert fix in finding.fix


def test_asking_for_one_device_accepts_the_cpu_but_not_in_silence():
    (finding,) = check_machine(tpu("tensorflow-cpu"), "single")
    assert (finding.code, finding.severity) == ("tpu-unreachable", "warning")


@pytest.mark.parametrize(
    ("machine", "backend"),
    [
        (gpu("tensorflow-cpu", "jax", "jax-cuda12-plugin"), "jax"),
        (gpu("tensorflow-cpu", "jax"), "tensorflow"),
        (tpu("tensorflow-tpu", "jax"), "tensorflow"),
        (replace(tpu("tensorflow-cpu", "jax", "libtpu"), tpu=None), "tensorflow"),
        (Hardware(builds=builds("jax")), "jax"),
    ],
)
def test_the_backend_is_the_one_that_is_built_for_the_accelerator(machine, backend):
    assert choose_backend(machine) == backend


def test_with_no_backend_the_one_for_the_accelerator_is_suggested():
    with pytest.raises(tfdist.TfdistError, match=r'pip install "jax\[tpu\]"'):
        choose_backend(tpu())


def test_the_troubleshooting_page_lists_every_code():
    package = Path(tfdist.__file__).parent
    source = "".join(path.read_text(encoding="utf-8") for path in package.rglob("*.py"))
    codes = set(re.findall(r'Finding\(\s*"([a-z0-9-]+)"', source))
    page = (package.parent / "docs/troubleshooting.md").read_text(encoding="utf-8")
    assert len(codes) > 15
    assert {code for code in codes if f"`{code}`" not in page} == set()
