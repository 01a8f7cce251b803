"""The mesh's programs, as XLA compiles them for GPUs and as they are lowered for a TPU."""

import math
import re
from collections import Counter
from itertools import product
from types import SimpleNamespace

import jax
import keras
import numpy as np
import pytest
from keras import layers

import tfdist
from benchmarks import planned_models
from tests.parity.test_same_model import CASES, CORE
from tests.support import ON_TENSORFLOW
from tfdist.data.batch import Batch
from tfdist.engines.mesh.absent import compile_only_gpus
from tfdist.hardware.catalogue import load_catalogue
from tfdist.model.unallocated import is_lazy
from tfdist.survival import DeepHit, DeepHitLoss
from tfdist.training.planner.dry_run import DryRun

T4S, P100, A100S = "kaggle-t4x2", "kaggle-p100", "8xA100-80GB"
LAYOUTS = [(T4S, False), (T4S, True), (P100, False), (A100S, False), (A100S, True)]
# No model has this size, and the rows outweigh the weights, as they do in a real run.
ROWS = 8 * 1009
# Bytes of counters, metrics and statistics, which may be copied or summed beside the weights.
SMALL = 4096
ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
COLLECTIVES = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
beyond_core = pytest.mark.beyond_core


def classifier(build, **arguments):
    model = build(**arguments)
    return model, Batch(*planned_models.data_for(model, 1))


def deephit():
    model = DeepHit(2, 16)
    model.compile("adam", DeepHitLoss())
    return model, Batch(np.ones((1, 24), "float32"), np.ones((1, 2), "float32"))


def recurrent():
    model = keras.Sequential([keras.Input((8, 16)), layers.LSTM(32), layers.Dense(8)])
    model.compile("adam", "mse")
    return model, Batch(np.ones((1, 8, 16), "float32"), np.ones((1, 8), "float32"))


MODELS = {
    "GPT": lambda: classifier(planned_models.transformer, blocks=1, length=16, words=512),
    "ResNet": lambda: classifier(planned_models.resnet, blocks=1),
    "DeepHit": deephit,
    "dropout": lambda: classifier(planned_models.normalized_mlp),
    "LSTM": recurrent,
}
IN_CORE = [
    ("GPT", "train", A100S, True),
    ("GPT", "predict", P100, False),
    ("ResNet", "train", T4S, False),
    ("DeepHit", "test", T4S, False),
]


def gpus(name):
    machine = load_catalogue().find(name)
    return compile_only_gpus(machine.device, machine.count)


def arrays_in(text):
    """Yield the dtype and the shape of each array that a piece of HLO names."""
    for dtype, sizes in ARRAY.findall(text):
        yield dtype, tuple(map(int, filter(None, sizes.split(","))))


def size_of(dtype, shape):
    return math.prod(shape) * int(re.sub(r"\D", "", dtype) or 8) // 8


def collective_bytes(hlo):
    """The bytes of one device's results, by the kind of collective."""
    found = Counter()
    for results, kind in re.findall(rf" = (.*?) ({COLLECTIVES})(?:-done)?\(", hlo):
        found[kind] += sum(size_of(*each) for each in arrays_in(results))
    return found


def views_of_a_share(hlo):
    """Shapes that merge a device's rows with another axis, which can make `ROWS` by chance."""
    shapes = {
        name: next(arrays_in(a))[1] for name, a in re.findall(r"(%\S+) = (\w+\[[\d,]*\])", hlo)
    }
    views = re.findall(r"(%\S+) = \S+ bitcast\((%[^)]+)\)", hlo)
    return {shapes[view] for view, source in views if ROWS not in shapes[source]}


def bytes_of(variables):
    return sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in variables)


def assert_state_is_donated(run, compiled):
    held = sum(math.prod(s.sharding.shard_shape(s.shape)) * s.dtype.itemsize for s in run.state)
    assert compiled.memory_analysis().alias_size_in_bytes >= held - SMALL / 16
    return held


def in_core_or_beyond(cases, core):
    return [pytest.param(*case, marks=() if case in core else beyond_core) for case in cases]


@pytest.mark.parametrize(
    ("name", "mode", "machine", "sharded"),
    in_core_or_beyond(
        [
            (name, mode, *layout)
            for name, mode, layout in product(MODELS, ("train", "test", "predict"), LAYOUTS)
            if mode == "train" or name in ("GPT", "ResNet", "DeepHit")
        ],
        IN_CORE,
    ),
)
def test_each_gpu_holds_its_share_and_exchanges_no_more_than_it_must(name, mode, machine, sharded):
    with tfdist.lazy():
        model, example = MODELS[name]()
    count, example = len(gpus(machine)), example if mode != "predict" else Batch(example.x)
    run = DryRun(model, mode, example, ROWS, gpus(machine), sharded=sharded)
    compiled = run.compile()
    hlo, held = compiled.as_text(), assert_state_is_donated(run, compiled)
    assert all(is_lazy(each) for each in run.variables if math.prod(each.shape) >= 1024)
    assert held <= bytes_of(run.state) / (count if sharded else 1) + SMALL

    moved, weights = collective_bytes(hlo), bytes_of(model.trainable_weights)
    if count == 1:
        assert not moved
        return
    # TensorFlow folds what depends on no input, such as a causal mask, if it is under 10 MiB.
    constants = arrays_in(" ".join(re.findall(r"(\S+) constant\(", hlo)))
    folded = {each for each in constants if ON_TENSORFLOW and size_of(*each) < 10 * 2**20}
    whole = {shape for _, shape in set(arrays_in(hlo)) - folded if ROWS in shape}
    whole -= views_of_a_share(hlo)
    # DeepHit's loss pairs a device's rows with all others, of which it gathers a few values.
    pairs_rows = name == "DeepHit" and mode != "predict"
    gathered = ROWS * 4 * 40 if pairs_rows else 0
    assert not [shape for shape in whole if shape.count(ROWS) > 1 or not pairs_rows]
    summed = moved.pop("all-reduce", 0) + count * moved.pop("reduce-scatter", 0)
    if mode == "train":
        # On TensorFlow, Adam squares a sparse gradient before it adds that up too.
        tables = [each for each in model.weights if each.name == "embeddings" and ON_TENSORFLOW]
        assert weights - SMALL <= summed <= weights + bytes_of(tables) + SMALL + gathered
    else:
        assert summed <= SMALL
    # Each of the two passes may gather the weights.
    least, most = (weights / 2, 2 * weights + SMALL) if sharded else (0, 0)
    assert least <= moved.pop("all-gather", 0) <= most + gathered
    assert not moved


@pytest.mark.parametrize(
    ("name", "machine", "sharded"),
    in_core_or_beyond(
        # Text stays on the host, which prepares each batch.
        [
            (n, *each)
            for n in CORE
            for each in (LAYOUTS[0], LAYOUTS[2], LAYOUTS[4])
            if "lookup" not in n
        ],
        [("masks and sparse gradients", T4S, False)],
    ),
)
def test_the_parity_suites_core_compiles_for_uneven_batches_of_a_table(name, machine, sharded):
    def as_fed(array):
        return array.astype("float32") if array.dtype == "float64" else array

    example = Batch(*CASES[name].data).map(as_fed)
    run = DryRun(CASES[name].build(), "train", example, 13, gpus(machine), sharded=sharded)
    compiled = run.compile(resident_rows=40)
    assert_state_is_donated(run, compiled)
    assert bool(collective_bytes(compiled.as_text())) == (machine != P100)


@pytest.mark.parametrize(("machine",), in_core_or_beyond([(T4S,), (A100S,)], [(T4S,)]))
def test_mixed_float16_multiplies_in_half_precision(machine):
    keras.config.set_dtype_policy("mixed_float16")
    with tfdist.lazy():
        model, example = classifier(planned_models.mlp)
    hlo = DryRun(model, "train", example, ROWS, gpus(machine)).compile().as_text()
    dtypes = dict(re.findall(r"(%\S+) = (\w+)\[", hlo))
    products = re.findall(r" (?:dot\((%.*?)\)|custom-call\((%.*?)\), \w+=\"__cublas)", hlo)
    factors = [dtypes[name] for each in products for name in "".join(each).split(", ")[:2]]
    # Five layers have three products each, but the first needs no gradient for its input.
    assert factors == ["f16"] * 2 * 14


@pytest.mark.parametrize(("micro_batch_size",), in_core_or_beyond([(None,), (8,)], []))
def test_a_sharded_model_of_17_gb_is_never_whole_on_a_gpu(micro_batch_size):
    with tfdist.lazy():
        model = keras.Sequential([keras.Input((16384,)), *(layers.Dense(16384) for _ in range(16))])
        model.compile("sgd", "mse")
    example, devices = Batch(*np.ones((2, 1, 16384), "float32")), gpus(A100S)
    run = DryRun(
        model, "train", example, 256, devices, sharded=True, micro_batch_size=micro_batch_size
    )
    use = run.compile().memory_analysis()
    assert use.argument_size_in_bytes + use.temp_size_in_bytes < bytes_of(model.weights) / 2


def attention():
    """Keras would take Splash for it, since it has no mask, and 128 divides its length."""
    rows = keras.Input((128, 8))
    model = keras.Model(rows, layers.MultiHeadAttention(1, 128)(rows, rows))
    model.compile("sgd", "mse")
    return model, Batch(*np.ones((2, 1, 128, 8), "float32"))


@pytest.mark.parametrize(
    ("name", "mode", "sharded"),
    in_core_or_beyond(
        product([*MODELS, "attention"], ("train", "test", "predict"), (False, True)),
        [("attention", "train", False), ("DeepHit", "train", True)],
    ),
)
def test_a_tpu_is_given_only_ops_that_xla_can_partition(name, mode, sharded, monkeypatch):
    with tfdist.lazy():
        model, example = (MODELS | {"attention": attention})[name]()
    cores, example = jax.devices(), example if mode != "predict" else Batch(example.x)
    if not ON_TENSORFLOW:
        monkeypatch.setattr(jax, "devices", lambda *_: [SimpleNamespace(platform="tpu")])
    run = DryRun(model, mode, example, 64, cores, sharded=sharded)
    text = run.lower(platform="tpu").as_text()
    assert "num_partitions = 8" in text and "stablehlo.dot" in text
    assert set(re.findall(r"custom_call @(\w+)", text)) <= {"Sharding"}
    assert not re.findall(r"= \"?mhlo\.\w+", text) and "xf64>" not in text
    donated = len(re.findall("tf.aliasing_output|jax.buffer_donor", text))
    assert donated >= len(model.trainable_weights)
