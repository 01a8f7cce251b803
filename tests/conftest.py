"""The tests run on the backend that KERAS_BACKEND names; by default on TensorFlow."""

import gc
import importlib.util
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Otherwise XLA leaves out roundings to half precision, and which ones depends on how it fuses.
os.environ["XLA_FLAGS"] = "--xla_allow_excess_precision=false"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import tfdist

BACKEND = os.environ.get("KERAS_BACKEND") or "tensorflow"
# Only the mesh's engines can take another count.
DEVICES = os.environ.get("TEST_DEVICES") or (8 if BACKEND == "jax" else 3)
tfdist.setup(cpu_devices=int(DEVICES), backend=BACKEND)

import keras  # noqa: E402
import pytest  # noqa: E402

if importlib.util.find_spec("tensorflow_datasets"):
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
# Tracing makes many objects, and each collection would walk all that the frameworks have loaded.
gc.freeze()
gc.set_threshold(50_000, 20, 20)

pytest.register_assert_rewrite("tests.support", "tests.parity.oracle")

# `scripts/test-builds` and `scripts/test-ranks` run these, each in the environment that it is for.
collect_ignore = ["builds", "launch", "ranks", "engines/tf" if BACKEND == "jax" else "engines/jax"]
collect_ignore += ["model/rows"] if BACKEND == "jax" else []
collect_ignore += ["examples"]  # And `scripts/test-examples` these.
# These are slow, and run only when named, as `.ci/run all` does.
collect_ignore += ["engines/tf/test_tpu.py", "engines/tf/test_pipeline.py"]
collect_ignore += ["training/test_split_models.py", "training/test_micro_batches.py"]


def pytest_addoption(parser):
    parser.addoption("--engines", help="The parity suite's engines, if not the usual ones.")


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
