"""Loaders of other libraries. Each test is skipped where its library is not installed."""

import numpy as np
import pytest

import tfdist
from tests.support import assert_same_weights, quick_mlp, regression

X, Y = regression(37)
RUN = {"epochs": 2, "shuffle": False, "verbose": 0}


def assert_trains_as_on_arrays(loader, **arguments):
    stock, ours = quick_mlp(), quick_mlp()
    stock.fit(X, Y, batch_size=8, **RUN)
    tfdist.fit(ours, loader, strategy="single", **RUN, **arguments)
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("kind", ["MapDataset", "IterDataset", "DataLoader", "endless"])
def test_grain(kind):
    grain = pytest.importorskip("grain")
    rows = list(zip(X, Y, strict=True))
    dataset = grain.MapDataset.source(rows).batch(8)
    if kind == "endless":
        with pytest.raises(tfdist.TfdistError, match="never ends"):
            tfdist.fit(quick_mlp(), dataset.repeat())
        assert_trains_as_on_arrays(dataset.repeat(), steps_per_epoch=5)
    elif kind == "DataLoader":
        sampler = grain.samplers.IndexSampler(37, grain.sharding.NoSharding(), num_epochs=1)
        batch = [grain.transforms.Batch(8)]
        assert_trains_as_on_arrays(
            grain.DataLoader(data_source=rows, sampler=sampler, operations=batch)
        )
    else:
        assert_trains_as_on_arrays(dataset if kind == "MapDataset" else dataset.to_iter_dataset())


@pytest.mark.parametrize("sized", [True, False])
def test_pytorch_data_loader(sized):
    torch = pytest.importorskip("torch")

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    table = torch.utils.data.TensorDataset(torch.tensor(X, requires_grad=True), torch.tensor(Y))
    assert_trains_as_on_arrays(torch.utils.data.DataLoader(table if sized else Rows(), 8))


def test_sparse_arrays_of_jax():
    sparse = pytest.importorskip("jax.experimental.sparse")
    model, x = quick_mlp(), X * (X > 0)
    padded = sparse.BCOO.fromdense(x, nse=x.size)
    found = tfdist.predict(model, iter([(padded,)]), verbose=0, strategy="single")
    np.testing.assert_allclose(found, model(x), atol=1e-6)
