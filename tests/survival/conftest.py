import json
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def pycox():
    return json.loads(Path(__file__).with_name("pycox_reference.json").read_text())
