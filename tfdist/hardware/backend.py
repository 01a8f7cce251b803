"""Reading the user's choice of Keras's backend, and loading one."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from tfdist.errors import RESTART, CheckError, Finding

BACKENDS = ("tensorflow", "jax")


def loaded_backend() -> str | None:
    keras = sys.modules.get("keras")
    return keras.backend.backend() if keras else None


def configured_backend() -> str | None:
    """Return the backend chosen in KERAS_BACKEND or keras.json, or None."""
    folder = Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser()
    try:
        saved = json.loads((folder / "keras.json").read_bytes()).get("backend")
    except (OSError, ValueError):  # as Keras does, go on without it
        saved = None
    # Keras writes "tensorflow" there by itself, so that is nobody's choice.
    return os.environ.get("KERAS_BACKEND") or (None if saved == "tensorflow" else saved)


def load_backend(backend: str) -> None:
    """Import Keras on this backend, or raise CheckError."""
    if backend not in BACKENDS:
        cause = f'tfdist does not run on the "{backend}" backend.'
        fix = f'{RESTART} `tfdist.setup(backend="tensorflow")`, or the same with "jax".'
        raise CheckError(Finding("backend-unsupported", "error", cause, fix))
    loaded = loaded_backend()
    if loaded is None:
        _import_keras(backend)
    elif loaded != backend:
        cause = f'Keras is already loaded on "{loaded}", and cannot change to "{backend}".'
        fix = f'{RESTART} `tfdist.setup(backend="{backend}")`.'
        raise CheckError(Finding("backend-loaded", "error", cause, fix))


def _import_keras(backend: str) -> None:
    before = os.environ.get("KERAS_BACKEND")
    os.environ["KERAS_BACKEND"] = backend
    try:
        import keras  # noqa: F401
    except Exception as error:  # a broken install raises anything at all
        os.environ["KERAS_BACKEND"] = before or ""
        missing = isinstance(error, ModuleNotFoundError) and error.name == backend
        cause = f'Keras cannot load its "{backend}" backend: {str(error).strip().rstrip(".")}.'
        fix = f"Run `pip install {'' if missing else '--force-reinstall '}{backend}`."
        code = "no-backend" if missing else "backend-broken"
        raise CheckError(Finding(code, "error", cause, fix)) from error
