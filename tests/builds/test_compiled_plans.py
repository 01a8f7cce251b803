"""`tfdist.plan` where JAX's CUDA plugin is installed."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import tfdist
from benchmarks import planned_models
from tests.support import ON_TENSORFLOW, run_python
from tfdist.model.unallocated import is_lazy
from tfdist.training.planner.planning import plan_machines
from tfdist.training.planner.query import Query

OWN = """
devices:
  Described: {{kind: GPU, memory: {memory}, tflops_float32: 30, memory_gb_per_s: 900,
    compute_capability: {capability}, multiprocessors: 128}}
  Vague: {{kind: GPU, memory: 24 GiB, tflops_float32: 30, memory_gb_per_s: 900}}
"""
beyond_core = pytest.mark.beyond_core


def planned(model, machines, rows=32, compiler=None):
    return plan_machines(model, Query.checked(machines, rows, None, 1, None, compiler))


def dense(count=1, width=1024):
    with tfdist.lazy():
        stack = [layers.Dense(width, "tanh") for _ in range(count)]
        model = keras.Sequential([keras.Input((width,)), *stack])
        model.compile("sgd", "mse")
    return model


@pytest.fixture
def own_gpu(tmp_path, monkeypatch):
    def describe(memory="24 GiB", capability=8.9):
        (tmp_path / "own.yaml").write_text(OWN.format(memory=memory, capability=capability))
        monkeypatch.setenv("TFDIST_MACHINES", str(tmp_path / "own.yaml"))

    return describe


def test_the_table_says_whose_figure_each_is(own_gpu):
    own_gpu()
    model = dense()
    plans = planned(model, ["Described", "Vague", "kaggle-tpu-v3-8"], 4096)
    assert [plan.compiled for plan in plans] == [True, False, False]
    # The kernel, the inputs and the targets, and between one and three arrays of results.
    assert 4.2e6 + 3 * 16.7e6 < plans[0].bytes_per_device < 3 * 4.3e6 + 5 * 16.8e6
    (row,) = (line for line in str(plans).splitlines() if line.startswith("Memory is"))
    assert row.split()[2:] == ["the", "compiler's", "an", "estimate", "an", "estimate"]
    assert "compute_capability" in plans[1].notes[0]
    assert all(map(is_lazy, model.weights)) and not model.optimizer.built


def test_a_large_model_is_compiled_only_on_request():
    (plan,) = planned(dense(60, 32), "T4")
    assert not plan.compiled and "compiler=True" in plan.notes[0]
    assert not planned(dense(), "T4", compiler=False)[0].compiled


@beyond_core
def test_each_gpu_of_the_catalogue_is_compiled_for():
    plans = planned(dense(), ["T4", "P100", "V100", "A100", "A100-80GB"], compiler=True)
    assert all(plan.compiled for plan in plans), plans


@beyond_core
def test_several_gpus_are_compiled_for_if_they_run_a_mesh():
    (sharded,) = planned(dense(10, 16384), "kaggle-t4x2", 256)
    assert (sharded.strategy, sharded.compiled, sharded.fits) == ("sharded", True, True)
    (whole,) = planned(dense(2), "kaggle-t4x2", 8192)
    assert whole.replicas == 2 and whole.compiled != ON_TENSORFLOW


@beyond_core
def test_what_the_compiler_finds_too_large_takes_micro_batches(own_gpu):
    model = dense(4, 64)
    estimate, compiled = (planned(model, "T4", 1024, each)[0] for each in (False, True))
    # The estimate leaves out cuBLAS's workspace, which is much of so small a step.
    between = 0.95 * compiled.bytes_per_device
    assert estimate.bytes_per_device < between
    own_gpu(f"{between / 0.9 / 1e6:.3f} MB", 7.5)
    (plan,) = planned(model, "Described", 1024)
    assert plan.compiled and plan.fits and plan.micro_batch_size in (512, 256)


@beyond_core
@pytest.mark.parametrize("name", planned_models.GPU_BATCHES)
def test_the_estimate_is_within_15_percent_of_the_compiler(name):
    with tfdist.lazy():
        model = getattr(planned_models, name)()
    rows = planned_models.GPU_BATCHES[name]
    estimate, compiled = (planned(model, "T4", rows, each)[0] for each in (False, True))
    assert compiled.compiled
    assert estimate.bytes_per_device == pytest.approx(compiled.bytes_per_device, rel=0.15)


@beyond_core
def test_training_goes_as_if_nothing_had_been_compiled():
    def trained(compiles):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), layers.Dropout(0.5, seed=1), layers.Dense(2)])
        model.compile("adam", "mse", metrics=["accuracy"])
        assert not compiles or planned(model, "T4")[0].compiled
        x = np.arange(32.0).reshape(8, 4)
        history = tfdist.fit(model, x, x[:, :2], 4, strategy="mesh", shuffle=False, verbose=0)
        return history.history, [each.numpy().tolist() for each in model.variables]

    assert trained(True) == trained(False)


@beyond_core
def test_a_fresh_process_needs_no_setting():
    printed = run_python(
        """
        import json, tfdist
        tfdist.setup()
        import keras
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
        print(json.dumps(tfdist.plan(model, "T4").as_dict()))
        """
    )
    assert json.loads(printed.splitlines()[-1])["compiled"]
