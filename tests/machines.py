"""Machines that are not here, as the files, variables and packages by which they are known."""

import json
import os
import sys
from types import SimpleNamespace

import pynvml

from tfdist.hardware import detect

V3 = {"device": "0x0027", "subsystem_device": "0x004f"}
T4, P100 = ("Tesla T4", 15 * 2**30, (7, 5)), ("Tesla P100-PCIE-16GB", 16 * 2**30, (6, 0))
V100 = ("Tesla V100-SXM2-16GB", 16 * 2**30, (7, 0))
KAGGLE = {"KAGGLE_KERNEL_RUN_TYPE": "Interactive", "COLAB_RELEASE_TAG": "release"}
JAX_FOR_TPU = {"jax": "0.7.2", "libtpu": "0.0.23"}
KAGGLE_GPU_IMAGE = {"tensorflow": "2.20.0", "jax": "0.7.2", "jax-cuda12-plugin": "0.7.2"}

MACHINES = {
    "laptop": {"packages": {"tensorflow": "2.22.0"}},
    "kaggle-t4x2": {"gpus": [T4, T4], "environ": KAGGLE, "packages": KAGGLE_GPU_IMAGE},
    "kaggle-p100": {"gpus": [P100], "environ": KAGGLE, "packages": KAGGLE_GPU_IMAGE},
    "kaggle-tpu-v3-8": {
        "chips": [V3] * 4,
        "environ": {**KAGGLE, "ISTPUVM": "1"},
        "packages": {"tensorflow-cpu": "2.20.0", **JAX_FOR_TPU},
    },
    "kaggle-tpu-v5e-8": {
        "chips": [{"device": "0x0063"}] * 8,
        "environ": {**KAGGLE, "ISTPUVM": "1"},
        "packages": {"tensorflow-cpu": "2.20.0", **JAX_FOR_TPU},
    },
    "colab-tpu": {
        "chips": [{"device": "0x006f"}],
        "environ": {"COLAB_TPU_1VM": "1"},
        "packages": JAX_FOR_TPU,
    },
    "tpu-vm": {
        "chips": [{"device": "0x005e"}] * 4,
        "packages": {"tensorflow-tpu": "2.20.0", **JAX_FOR_TPU},
    },
    "4xV100": {
        "gpus": [V100] * 4,
        "nvlink": True,
        "environ": {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"},
        "packages": {"tensorflow": "2.20.0", "horovod": "0.28.1"},
    },
}


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def add_pci(root, address, **attributes):
    for name, value in attributes.items():
        write(root / "sys/bus/pci/devices" / address / name, value + "\n")


def add_tpu(root, chips):
    add_pci(root, "0000:00:03.0", vendor="0x1ae0", device="0x0042")  # the cloud's network card
    for index, chip in enumerate(chips):
        add_pci(root, f"0000:00:{index + 4:02x}.0", vendor="0x1ae0", **chip)
        up_to_v4 = chip["device"] in ("0x0027", "0x005e")
        write(root / (f"dev/accel{index}" if up_to_v4 else f"dev/vfio/{index}"))


def add_process(root, pid, *files):
    write(root / f"proc/{pid}/comm", "python3\n")
    (root / f"proc/{pid}/fd").mkdir()
    for number, file in enumerate(files):
        (root / f"proc/{pid}/fd/{number}").symlink_to(file)


def install(site, name, version, library_bytes=None):
    """As pip would; a TensorFlow overwrites the library of the one before."""
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    write(folder / "METADATA", f"Name: {name}\nVersion: {version}\n")
    if library_bytes:
        write(site / "tensorflow/libtensorflow_cc.so.2", "x" * library_bytes)
        write(folder / "RECORD", f"tensorflow/libtensorflow_cc.so.2,sha256=,{library_bytes}\n")


def become(patch, root, chips=(), gpus=(), nvlink=False, environ=None, packages=None):
    """Make `describe_machine` find this machine, laid out under `root`."""
    add_tpu(root, chips)
    for name, version in (packages or {}).items():
        install(root / "site", name, version)
    patch.setattr(detect, "ROOT", root)
    patch.setattr(detect, "sys", SimpleNamespace(path=[str(root / "site")], platform=sys.platform))
    for name in list(os.environ):
        if name.startswith(("KAGGLE", "COLAB", "ISTPUVM", "CUDA_", "OMPI_", "SLURM_", "TF_CONFIG")):
            patch.delenv(name)
    for name, value in (environ or {}).items():
        patch.setenv(name, value if isinstance(value, str) else json.dumps(value))
    _fake_driver(patch, gpus, nvlink)


def _fake_driver(patch, gpus, nvlink):
    def start():
        if not gpus:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def link_state(gpu, link):
        if not nvlink or link > 5:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return pynvml.NVML_FEATURE_ENABLED

    answers = {
        "nvmlInit": start,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: gpus[index],
        "nvmlDeviceGetName": lambda gpu: gpu[0],
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(total=gpu[1]),
        "nvmlDeviceGetCudaComputeCapability": lambda gpu: gpu[2],
        "nvmlDeviceGetNvLinkState": link_state,
    }
    for name, answer in answers.items():
        patch.setattr(pynvml, name, answer)
