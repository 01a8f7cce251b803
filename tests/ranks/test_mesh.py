"""A mesh over ranks that have several devices each, as the hosts of a TPU do."""

import numpy as np

import tfdist
from tests import rehearsal
from tests.parity.oracle import Case, Engine, assert_parity
from tests.ranks.test_sharded_input import assert_trains_as_one, cut, global_batches
from tests.support import DEVICES, ON_TENSORFLOW, mlp, regression
from tfdist.cluster.joining import start_mesh


def test_auto_spans_all_hosts_of_a_tpu(monkeypatch):
    start_mesh()  # as `setup` does beside a TPU
    rehearsal.jax_tpu(monkeypatch)
    engine = Engine("auto", tfdist.size() * DEVICES)
    plan = assert_parity(Case(mlp, regression(21), {"epochs": 2}), engine)
    assert (plan.strategy, plan.ranks, plan.bridged) == ("tpu", tfdist.size(), ON_TENSORFLOW)


def test_a_ranks_own_rows_need_not_divide_by_its_devices():
    by_rank = [cut(*regression(11, seed=rank)) for rank in range(tfdist.size())]
    own = [np.concatenate(parts) for parts in zip(*by_rank[tfdist.rank()], strict=True)]
    batch_size = 4 * tfdist.size()
    assert_trains_as_one(mlp, lambda: own, global_batches(by_rank), "mesh", batch_size=batch_size)
