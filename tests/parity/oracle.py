"""Stock `model.fit` on one device, and what counts as equal to it."""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pytest

import tfdist
from tests.support import ON_TENSORFLOW
from tfdist.model.batch_norm import batch_norm_layers
from tfdist.model.internals import all_layers

ROUNDING = 1e-5


class Engine(NamedTuple):
    strategy: object  # what is passed as `strategy=`
    replicas: int
    holds_text: bool = True
    always_xla: bool = False  # on TensorFlow
    micro_batch_size: object = "auto"

    @property
    def arguments(self):
        return {"strategy": self.strategy, "micro_batch_size": self.micro_batch_size}

    @property
    def is_bridged(self):
        return ON_TENSORFLOW and self.strategy in ("mesh", "sharded")

    @property
    def at_once(self):
        return self._replace(micro_batch_size=1000) if self.in_micro_batches else self

    @property
    def in_micro_batches(self):
        return self.strategy == "pipeline" or self.micro_batch_size != "auto"


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


@dataclass
class Case:
    build: Callable[[], keras.Model]
    data: tuple  # (x,), (x, y) or (x, y, sample_weight)
    arguments: dict = field(default_factory=dict)
    # Each batch's rows, where they are not `batch_size`; the data then goes in as a dataset.
    batch_rows: list | None = None
    # For arguments that Keras refuses: the case that says the same in Keras's terms.
    stock: "Case | None" = None
    # Where Keras itself trains another model under XLA: the oracle for an engine that needs XLA.
    stock_under_xla: "Case | None" = None
    calls: int = 1
    # Whether a row's place in the batch matters, as it does to a random draw. Keras's distance
    # from itself on reordered rows is then no measure of rounding, and does not widen the bound.
    by_position: bool = False
    # Under this, Keras's results are kept in the folder that ORACLE_CACHE names, if any.
    name: str | None = None

    def run(self, fit, permuted=False):
        """The weights, optimizer state and logs after `fit(model, ...)`, by name."""
        keras.utils.set_random_seed(0)
        model = self.build()
        arguments = {"batch_size": 8, "epochs": 4, "shuffle": False, "verbose": 0, **self.arguments}
        data = self._data_arguments(arguments["batch_size"], permuted)
        histories = [fit(model, **data, **arguments) for _ in range(self.calls)]
        state = {f"weight {i} ({v.name})": v.numpy() for i, v in enumerate(model.weights)}
        state |= {f"optimizer {i}": v.numpy() for i, v in enumerate(model.optimizer.variables)}
        for call, history in enumerate(histories):
            state |= {f"log {call} {name}": log for name, log in history.history.items()}
        return {name: np.asarray(value, "float64") for name, value in state.items()}

    @cached_property
    def batch_statistics(self):
        return bool(batch_norm_layers(all_layers(self.build())))

    @cached_property
    def expected(self):
        return self._stock_run(permuted=False)

    @cached_property
    def stock_noise(self):
        """How far Keras is from itself when each batch's rows come in another order."""
        permuted = self._stock_run(permuted=True)
        return {name: _distance(permuted[name], self.expected[name]) for name in permuted}

    def _stock_run(self, permuted):
        folder = os.environ.get("ORACLE_CACHE")
        if not (folder and self.name):
            return (self.stock or self).run(keras.Model.fit, permuted)
        environment = f"{Path(sys.prefix).name} {keras.backend.backend()}"
        path = Path(folder, f"{environment} {self.name} {permuted}.npz")
        if not path.exists():
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                np.savez(file, **(self.stock or self).run(keras.Model.fit, permuted))
            os.replace(file.name, path)
        with np.load(path) as saved:
            return dict(saved)

    def _data_arguments(self, batch_size, permuted):
        rows = len(keras.tree.flatten(self.data)[0])
        ends = np.cumsum(self.batch_rows) if self.batch_rows else np.arange(0, rows, batch_size)
        batches = [part for part in np.split(np.arange(rows), ends) if len(part)]
        if permuted:
            batches = [np.random.default_rng(1).permutation(part) for part in batches]

        def take(part):
            return keras.tree.map_structure(lambda array: _for_keras(array[part]), self.data)

        if not self.batch_rows:
            return dict(
                zip(("x", "y", "sample_weight"), take(np.concatenate(batches)), strict=False)
            )
        if not ON_TENSORFLOW:
            return {"x": Batches(list(map(take, batches)))}
        import tensorflow as tf

        specs = keras.tree.map_structure(
            lambda array: tf.TensorSpec((None, *array.shape[1:]), array.dtype), self.data
        )
        dataset = tf.data.Dataset.from_generator(lambda: map(take, batches), output_signature=specs)
        return {"x": dataset.apply(tf.data.experimental.assert_cardinality(len(batches)))}


def assert_parity(case, engine):
    """Returns the plan of the last call."""
    plans = []

    def fit(model, **arguments):
        history = tfdist.fit(model, **arguments, **engine.arguments)
        assert history.plan.replicas == engine.replicas, history.plan
        plans.append(history.plan)
        return history

    has_text = any(array.dtype.kind == "U" for array in keras.tree.flatten(case.data))
    if has_text and not engine.holds_text:
        with pytest.raises(tfdist.TfdistError, match=r"cannot hold text.*\[text-tensor\]"):
            case.run(fit)
        return None
    if engine.micro_batch_size != "auto" and case.batch_statistics:  # the contract's one exception
        with pytest.warns(tfdist.TfdistWarning, match="statistics from micro-batches"):
            assert all(np.isfinite(value).all() for value in case.run(fit).values())
        engine = engine.at_once
    if has_text and engine.is_bridged:  # what the host prepares is not cut into micro-batches
        engine = engine.at_once
    if engine.always_xla and case.stock_under_xla:
        case = replace(case, stock=case.stock_under_xla, name=None)
    found = case.run(fit)
    assert list(found) == list(case.expected)
    distances = {name: _distance(found[name], case.expected[name]) for name in found}
    worst = max(distances, key=distances.get)
    # The second oracle run is made only when it could matter.
    assert distances[worst] <= ROUNDING or (
        not case.by_position and distances[worst] <= 10 * max(case.stock_noise.values())
    ), f"{worst} is {distances[worst]:.2g} from stock Keras"
    return plans[-1]


def _for_keras(array):
    is_text = array.dtype.kind == "U" and ON_TENSORFLOW  # Keras takes no NumPy text
    return keras.ops.convert_to_tensor(array) if is_text else array


def _distance(found, expected):
    assert found.shape == expected.shape
    assert np.isfinite(expected).all(), "the case itself diverges"
    return float(np.nan_to_num(np.abs(found - expected), nan=np.inf).max(initial=0))
