import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tfdist

tfdist.setup(cpu_devices=3, backend="tensorflow")

import keras  # noqa: E402
import pytest  # noqa: E402
from tensorflow_datasets.core.utils import gcs_utils  # noqa: E402

gcs_utils._is_gcs_disabled = True
# Tracing makes many objects, and each collection would walk all that the frameworks have loaded.
gc.freeze()
gc.set_threshold(50_000, 20, 20)

pytest.register_assert_rewrite("tests.support", "tests.parity.oracle")


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
