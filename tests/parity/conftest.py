"""The engines that the parity suite holds to the contract. A new engine is one more line."""

import pytest

from tests.parity.oracle import Engine
from tests.support import mirrored

ENGINES = {
    "single": lambda: Engine("single", 1),
    "mirrored-2": lambda: Engine(mirrored(2), 2),
    "mirrored-3": lambda: Engine("mirrored", 3),
}


@pytest.hookimpl(trylast=True)  # so that a case's engines run in a row and share its oracle
def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        metafunc.parametrize("engine", ENGINES, indirect=True)


@pytest.fixture
def engine(request):
    return ENGINES[request.param]()
