"""Runs Keras's own tests with tfdist in the place of Keras's loops.

`scripts/test-keras` makes this their conftest.py. tfdist gets two logical devices.
"""

import importlib.util
import os
import re

import pytest

import tfdist

BACKEND = os.environ["KERAS_BACKEND"]
tfdist.setup(cpu_devices=2, backend=BACKEND)

import keras  # noqa: E402

# The tests in which tfdist differs on purpose: a pattern of their names, the backends, the reason.
DIFFERENCES = [
    ("test_retracing$", ("tensorflow",), "a step is also traced to check it and to prove a split"),
    (
        "test_fit_eval_flow_for_jax_model_weights",
        ("jax",),
        "the model's variables keep their values while a callback runs, where Keras empties them",
    ),
]
# Words in the names of tests that need another library, and that library.
NEEDS = {"adapter_grain": "grain", "adapter_torch": "torch"}

# Many of the tests' models are layers with this base of `keras.Model` mixed in.
Trainer = next(kind for kind in keras.Model.__mro__ if "fit" in vars(kind))


def _routed(function):
    def method(self, *arguments, **keywords):
        return function(self, *arguments, **keywords)

    return method


@pytest.fixture(autouse=True)
def _through_tfdist(monkeypatch):
    from tfdist.training import arguments

    check_model = arguments.check_model

    def check_any_trainer(model, function):
        if isinstance(model, keras.Model):
            check_model(model, function)

    monkeypatch.setattr(arguments, "check_model", check_any_trainer)
    monkeypatch.setattr(Trainer, "layers", (), raising=False)
    for function in (tfdist.fit, tfdist.evaluate, tfdist.predict):
        monkeypatch.setattr(Trainer, function.__name__, _routed(function))


def skip_if_backend(backend, reason):
    """The tests import this."""
    return pytest.mark.skipif(backend == BACKEND, reason=reason)


def pytest_configure(config):
    for marker in ("requires_trainable_backend", "multi_device"):
        config.addinivalue_line("markers", f"{marker}: one of Keras's, which holds here")


def pytest_collection_modifyitems(items):
    for item in items:
        for pattern, backends, reason in DIFFERENCES:
            if BACKEND in backends and re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
        for word, library in NEEDS.items():
            if word in item.name and not importlib.util.find_spec(library):
                item.add_marker(pytest.mark.skip(reason=f"{library} is not installed"))
