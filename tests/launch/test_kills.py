import pytest

from benchmarks.kills import kill_repeatedly


@pytest.mark.beyond_core
def test_sigkill_at_random_moments_and_mid_write_neither_loses_nor_alters_the_run(tmp_path):
    counts = kill_repeatedly(kills=4, ranks=1, seed=1, folder=tmp_path)
    assert (counts["kills"], counts["lost"], counts["altered"]) == (4, 0, 0)
    assert counts["runs"] >= 1
