"""The engines that the parity suite holds to the contract. A new engine is one more line."""

import pytest

import tfdist
from tests import rehearsal
from tests.parity.oracle import Engine
from tests.support import DEVICES, ON_TENSORFLOW, mirrored
from tfdist.planning import tuning

ON_ALL_RANKS = tfdist.size() * DEVICES
# Each takes pytest's monkeypatch.
ENGINES = {
    "single": lambda _: Engine("single", 1),
    "mirrored-2": lambda _: Engine(mirrored(2), 2),
    "mirrored-3": lambda _: Engine("mirrored", 3),
    "tpu-3": lambda patch: Engine(rehearsal.tensorflow_tpu(patch, 3), 3, False, always_xla=True),
    "mesh": lambda _: Engine("mesh", DEVICES, always_xla=True),
    "sharded": lambda _: Engine("sharded", DEVICES, always_xla=True),
    "micro-mesh": lambda patch: ENGINES["mesh"](patch)._replace(micro_batch_size=2),
    "pipeline-3": lambda _: Engine("pipeline", 3),
    "micro": lambda _: Engine("single", 1, micro_batch_size=3),
    "micro-2": lambda _: Engine(mirrored(2), 2, micro_batch_size=3),
    "micro-tpu-3": lambda patch: ENGINES["tpu-3"](patch)._replace(micro_batch_size=2),
    # Under mpirun, where every rank runs the suite; see scripts/test-ranks.
    "horovod": lambda _: Engine("horovod", tfdist.size()),
    "multi_worker": lambda _: Engine("multi_worker", tfdist.size(), holds_text=ON_TENSORFLOW),
    "sharded-ranks": lambda _: Engine("sharded", ON_ALL_RANKS, ON_TENSORFLOW, ON_TENSORFLOW),
    "mesh-ranks": lambda _: Engine("mesh", ON_ALL_RANKS, ON_TENSORFLOW, ON_TENSORFLOW),
    "micro-ranks": lambda _: Engine("auto", tfdist.size(), ON_TENSORFLOW, micro_batch_size=2),
    "jax-single": lambda _: Engine("single", 1, holds_text=False),
    "jax-mirrored-3": lambda patch: Engine(rehearsal.jax_mirrored(patch, 3), 3, holds_text=False),
    "jax-tpu-8": lambda patch: Engine(rehearsal.jax_tpu(patch), 8, holds_text=False),
    "jax-sharded-8": lambda _: Engine("sharded", 8, holds_text=False),
    "jax-micro-3": lambda patch: ENGINES["jax-mirrored-3"](patch)._replace(micro_batch_size=2),
}
USUAL = ["mirrored-3"]  # CONTRIBUTING.md says what runs the others
if not ON_TENSORFLOW:
    USUAL = ["jax-single", "jax-tpu-8", "jax-sharded-8"]


@pytest.hookimpl(trylast=True)  # so that a case's engines run in a row and share its oracle
def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        asked = metafunc.config.getoption("engines")
        metafunc.parametrize("engine", asked.split(",") if asked else USUAL, indirect=True)


@pytest.fixture
def engine(request, monkeypatch):
    monkeypatch.setattr(tuning, "BRIEF_STEPS", 0)  # so that these few steps run as many would
    return ENGINES[request.param](monkeypatch)
