"""The engines that the parity suite holds to the contract. A new engine is one more line."""

import pytest

from tests.parity.oracle import Engine
from tests.support import mirrored

ENGINES = {
    "single": lambda: Engine("single", 1),
    "mirrored-2": lambda: Engine(mirrored(2), 2),
    "mirrored-3": lambda: Engine("mirrored", 3),
}


@pytest.fixture(params=ENGINES)
def engine(request):
    return ENGINES[request.param]()
