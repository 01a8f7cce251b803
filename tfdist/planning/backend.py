"""Choosing which Keras backend to load."""

from __future__ import annotations

from tfdist.errors import CheckError, Finding
from tfdist.hardware.description import Hardware


def choose_backend(machine: Hardware) -> str:
    """Return the installed backend that is built for the accelerator; in a tie, TensorFlow."""
    installed, kind = machine.builds.backends, machine.present
    if not installed:
        package = {"TPU": '"jax[tpu]"', "GPU": '"tensorflow[and-cuda]"', None: "tensorflow"}[kind]
        cause = "Neither TensorFlow nor JAX is installed, and Keras needs one of them."
        raise CheckError(Finding("no-backend", "error", cause, f"Run `pip install {package}`."))
    reaching = [
        backend for backend in installed if kind and machine.builds.can_reach(backend, kind)
    ]
    return (reaching or installed)[0]
