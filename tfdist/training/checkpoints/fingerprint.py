"""A fingerprint of what a model's training step computes, from its trace for one device.

The trace is made of shapes alone, so it is the same for every strategy, device count and
micro-batch size, and allocates no lazy or split variable.
"""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import Batch
from tfdist.data.bookmark import global_generators, set_global_generators
from tfdist.model.internals import all_layers
from tfdist.model.lazy import lazy
from tfdist.model.state import state_of
from tfdist.model.unallocated import is_lazy
from tfdist.training.checkpoints.op_digest import OpDigest

# Raise this when the same step would get another fingerprint.
_METHOD = 1
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc", "pure_callback", "io_callback"}

StepFingerprint = dict[str, Any]


def trace_program(model: keras.Model, example: Batch) -> StepFingerprint:
    """Trace a built model's training step, and return its fingerprint as plain data."""
    if keras.backend.backend() == "jax":
        from tfdist.training.checkpoints.fingerprint_jax import hash_step, platform
    else:
        from tfdist.training.checkpoints.fingerprint_tf import hash_step, platform

    listing, generators = OpDigest(), global_generators()
    with lazy() if any(map(is_lazy, state_of(model, "train").values())) else nullcontext():
        hash_step(model, example, listing)
    set_global_generators(generators)  # a run must draw the same with checkpoints as without
    shapes = [tuple(array.shape) for array in example.arrays()]
    return {
        # Fingerprints can be compared only where these are equal.
        "conditions": {
            "backend": keras.backend.backend(),
            "kind of device": platform(),
            "version of tfdist": _METHOD,
            "shape of the first batch": str(shapes),
            **_versions(model),
        },
        "digest": listing.digest.hexdigest(),
        "ops": dict(listing.ops),
        "floats": np.array(listing.floats, np.float64).reshape(-1, 3),
    }


def program_difference(then: StepFingerprint, now: StepFingerprint) -> str | None:
    """Describe how two traces differ, or return None if they are the same."""
    for name in {**now["ops"], **then["ops"]}:
        if (before := then["ops"].get(name, 0)) != (after := now["ops"].get(name, 0)):
            return f"the step's count of {name} ops was {before}, and is now {after}"
    if then["digest"] != now["digest"]:
        return "the step's ops have other inputs, attributes or dtypes"
    (old, allowed, is_scalar), new = then["floats"].T, now["floats"][:, 0]
    for index in np.flatnonzero(np.abs(old - new) > allowed):
        if is_scalar[index]:
            return f"a constant in the step was {old[index]:.7g}, and is now {new[index]:.7g}"
        return "a constant array in the step has other values"
    return None


def changed_condition(then: StepFingerprint, now: StepFingerprint) -> str | None:
    """Return the name of a changed condition that can alter the same model's trace, or None."""
    before, after = then["conditions"], now["conditions"]
    return next((name for name in before if after.get(name, before[name]) != before[name]), None)


def calls_python(program: StepFingerprint) -> bool:
    """Return whether the step calls Python, which hides part of it from the trace."""
    return not _PYTHON_OPS.isdisjoint(program["ops"])


def _versions(model: keras.Model) -> dict[str, str]:
    parts = [*all_layers(model), *keras.tree.flatten(getattr(model, "loss", None))]
    packages = {str(getattr(part, "__module__", "")).partition(".")[0] for part in parts}
    return {
        f"version of {name}": str(getattr(sys.modules.get(name), "__version__", None))
        for name in sorted(packages | {"keras", keras.backend.backend()})
    }
