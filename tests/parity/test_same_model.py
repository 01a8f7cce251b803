"""Contract point 2: weights, optimizer state and logs equal stock `model.fit` on one device."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import tfdist
from tests import rehearsal
from tests.parity import models
from tests.parity.conftest import ENGINES
from tests.parity.mixing import MIXING
from tests.parity.oracle import Case, Engine, assert_parity
from tests.support import ON_TENSORFLOW, mlp, regression, two_output_model, two_targets

RANDOM = np.random.default_rng(0)
X, Y = regression(40)  # five batches of 8: four epochs make the contract's 20 steps
UNEVEN = regression(37)
_, TARGETS = two_targets(40)
UNEVEN_TARGETS = two_targets(37)
EVENT = TARGETS["event-output"]
WEIGHTS = RANDOM.uniform(0, 2, 40).astype("float32")
CLASSES = RANDOM.integers(0, 3, 40)
TOKENS = RANDOM.integers(1, 12, (37, 6)) * (np.arange(6) < RANDOM.integers(1, 7, (37, 1)))
TAGS = RANDOM.integers(0, 3, (37, 6))
COLOURS = RANDOM.choice(["red", "green", "blue", "unseen"], (40, 1))
SURVIVAL = np.column_stack([RANDOM.integers(0, 4, 37), RANDOM.integers(0, 3, 37)])
IMAGES = RANDOM.normal(size=(37, 6, 6, 2)).astype("float32")
SEQUENCES = IMAGES.reshape(37, 24, 3)[:, :16], UNEVEN[1]
SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
OUTPUT_METRICS = {"time-output": ["mae"], "event-output": ["accuracy", "AUC"]}


def with_optimizer(make, data=(X, Y), **compile_arguments):
    return Case(lambda: mlp(optimizer=make(), **compile_arguments), data)


def batch_norm(optimizer="sgd", **arguments):
    return lambda: mlp(layers.BatchNormalization(momentum=0.8, **arguments), optimizer=optimizer)


def half_precision(policy, data):
    under_xla = Case(lambda: models.with_policy(policy, "sgd", jit_compile=True), data)
    return Case(lambda: models.with_policy(policy, "sgd"), data, stock_under_xla=under_xla)


CASES = {
    # Batches
    "uneven last batch": Case(mlp, UNEVEN, {"validation_data": regression(11, seed=1)}),
    "last batch with fewer rows than devices": Case(batch_norm(), regression(33)),
    "last batch of two rows": Case(batch_norm(), regression(34)),
    "uneven first batch": Case(two_output_model, (X, TARGETS), batch_rows=[3, 12, 12, 12, 1]),
    "batches smaller than the devices": Case(mlp, regression(5), {"batch_size": 1}),
    "steps_per_execution": Case(lambda: two_output_model(steps_per_execution=32), UNEVEN_TARGETS),
    "two calls in a row": Case(two_output_model, UNEVEN_TARGETS, {"epochs": 2}, calls=2),
    # Several inputs and outputs
    "two outputs, with everything": Case(
        lambda: two_output_model(
            optimizers.AdamW(0.01, global_clipnorm=0.3, use_ema=True),
            loss_weights={"time-output": 0.5, "event-output": 2.0},
            metrics=OUTPUT_METRICS,
        ),
        UNEVEN_TARGETS,
        {"validation_split": 0.2},
    ),
    "dict outputs with sample weights": Case(
        lambda: two_output_model(nest=dict, weighted_metrics=OUTPUT_METRICS),
        (X, TARGETS, {"time-output": WEIGHTS, "event-output": WEIGHTS[::-1]}),
    ),
    "list inputs": Case(
        lambda: models.several_inputs(list), ([X[:, :2], X[:, 2:]], [Y, EVENT], WEIGHTS)
    ),
    "dict inputs": Case(
        lambda: models.several_inputs(dict), ({"right": X[:, 2:], "left": X[:, :2]}, (Y, EVENT))
    ),
    "an output without a loss": Case(models.output_without_loss, (X, Y)),
    "an unbuilt subclassed model": Case(
        lambda: models.compiled(
            models.Subclassed(), "adam", {"time-output": "mse", "event-output": "bce"}
        ),
        UNEVEN_TARGETS,
    ),
    "its own compute_loss": Case(lambda: models.compiled(models.Autoencoder(), "sgd"), UNEVEN[:1]),
    # Weights and masks
    "sample weights": Case(lambda: mlp(weighted_metrics=["mae"]), (X, Y, WEIGHTS)),
    "class weights": Case(
        lambda: mlp(loss=SPARSE, outputs=3), (X, CLASSES), {"class_weight": {0: 3.0, 2: 0.5}}
    ),
    "class weights for one of two outputs": Case(
        two_output_model,
        (X, TARGETS),
        {"class_weight": {"event-output": {0: 0.5, 1: 4.0}}},
        stock=Case(
            two_output_model,
            (X, list(TARGETS.values()), [np.ones(40), np.where(EVENT[:, 0], 4.0, 0.5)]),
        ),
    ),
    "masks and sparse gradients": Case(models.tagger, (TOKENS, TAGS)),
    "masks through a recurrent layer": Case(
        lambda: models.tagger("sgd", lambda: [layers.LSTM(3, return_sequences=True)]),
        (TOKENS, TAGS),
    ),
    # Terms of the loss
    "regularizers and add_loss": Case(
        lambda: mlp(
            layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1"), models.Penalty()
        ),
        UNEVEN,
    ),
    "a regularized embedding": Case(models.regularized_embedding, (TOKENS, UNEVEN[1])),
    "a contrastive loss": Case(
        lambda: mlp(loss=models.contrastive_loss, outputs=4), (UNEVEN[0], CLASSES[:37, None])
    ),
    "DeepHit": Case(models.deephit, (UNEVEN[0], SURVIVAL), {"validation_split": 0.25}),
    "a saturated sigmoid": Case(lambda: models.saturated(layers.Activation("sigmoid")), (X, EVENT)),
    "a saturated sigmoid of the backend's": Case(
        lambda: models.saturated(models.raw_sigmoid()), (X, EVENT)
    ),
    # Optimizers
    "clipnorm and a schedule": with_optimizer(
        lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 15), 0.9, clipnorm=0.05)
    ),
    "clipvalue and EMA": with_optimizer(
        lambda: optimizers.Adam(0.01, clipvalue=0.02, use_ema=True, ema_overwrite_frequency=3)
    ),
    "weight decay and constraints": Case(models.constrained_and_excluded, (X, Y)),
    "accumulation": with_optimizer(
        lambda: optimizers.Adam(0.01, gradient_accumulation_steps=3), UNEVEN
    ),
    "a loss scale that overflows": with_optimizer(
        lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.001), 2.0**127, 4), (X, Y + 3)
    ),
    # Layers
    "weights too large to share a buffer": Case(
        lambda: mlp(layers.Dense(512), layers.Dense(512)), UNEVEN
    ),
    "BatchNormalization": Case(batch_norm(), UNEVEN, {"validation_data": (X, Y)}),
    "BatchNormalization with Adam": Case(batch_norm("adam"), UNEVEN),
    "BatchNormalization with a mask": Case(
        lambda: models.tagger("sgd", lambda: [layers.BatchNormalization()]), (TOKENS, TAGS)
    ),
    "BatchNormalization of images": Case(models.convolutional, (IMAGES, UNEVEN[1])),
    "global max pooling": Case(
        lambda: models.max_pooled(jit_compile=not ON_TENSORFLOW),  # each backend's default
        SEQUENCES,
        stock=Case(models.max_pooled, SEQUENCES),
    ),
    "a layer that rewrites its weights": Case(
        lambda: mlp(layers.SpectralNormalization(layers.Dense(4))), (X, Y)
    ),
    "frozen layers": Case(models.frozen, (X, Y)),
    "strings through a lookup": Case(
        models.string_lookup, ({"colour": COLOURS, "size": X[:, :1]}, Y)
    ),
    "mixed_float16": half_precision("mixed_float16", UNEVEN),
    "mixed_float16 where only the sum of the gradients overflows": half_precision(
        "mixed_float16", (X + 1, Y * 0 + 3)
    ),
    "mixed_float16 where only each row's gradient overflows": Case(
        models.float16_product,
        (np.full((8, 1), 256.0), np.array([[256.0]] * 4 + [[-256.0]] * 3 + [[-255.0]])),
    ),
    "mixed_bfloat16": half_precision("mixed_bfloat16", UNEVEN),
    # With jit_compile=True each device's part is compiled by XLA, as it is by default on GPUs
    "XLA with masks and sparse gradients": Case(
        lambda: models.tagger(jit_compile=True),
        (TOKENS, TAGS),
        stock=Case(models.tagger, (TOKENS, TAGS)),
    ),
    "XLA with add_loss": Case(
        lambda: mlp(models.Penalty(), jit_compile=True),
        UNEVEN,
        stock=Case(lambda: mlp(models.Penalty()), UNEVEN),
    ),
    "XLA with an output without a loss": Case(
        lambda: models.output_without_loss(jit_compile=True),
        (X, Y),
        stock=Case(models.output_without_loss, (X, Y)),
    ),
}
if ON_TENSORFLOW:  # on JAX, Keras refuses to build it
    CASES["synchronized BatchNormalization"] = Case(batch_norm(synchronized=True), UNEVEN)
CASES |= MIXING
for name, case in CASES.items():
    case.name = name
# Between them, these reach each way in which an engine splits a batch and joins the results.
CORE = [
    "last batch with fewer rows than devices",
    "two outputs, with everything",
    "masks and sparse gradients",
    "regularizers and add_loss",
    "a contrastive loss",
    "a loss scale that overflows",
    "weights too large to share a buffer",
    "global max pooling",
    "strings through a lookup",
    "mixed_float16",
    "mixed_float16 where only each row's gradient overflows",
    "a position embedding under Adam",
]
BEYOND = [pytest.param(name, marks=pytest.mark.beyond_core) for name in CASES if name not in CORE]


# What a TPU does slowly is warned of; no other warning is expected.
@pytest.mark.filterwarnings(r"ignore:.*\[tpu-float16\]")
@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
@pytest.mark.parametrize("name", CORE + BEYOND)
def test_trains_the_model_that_one_device_would(name, engine):
    # JAX proves micro-batches for the whole step or not at all, and says when it cannot.
    unproven = name in MIXING and name != "a position embedding under Adam"
    warns = unproven and engine.in_micro_batches and not ON_TENSORFLOW
    warning = pytest.warns(tfdist.TfdistWarning, match="works on all of a batch at once")
    with warning if warns else nullcontext():
        assert_parity(CASES[name], engine)


@pytest.mark.parametrize("seed", range(6))
def test_any_rows_batch_size_and_device_count_give_the_same_model(seed, monkeypatch, pytestconfig):
    random = np.random.default_rng(seed)
    rows, batch_size, devices = random.integers(1, 50), random.integers(1, 20), seed % 3 + 1
    arguments = {"batch_size": int(batch_size), "epochs": 2}
    case = Case(
        lambda: mlp(loss=models.contrastive_loss, outputs=3),
        (regression(rows, seed)[0], random.integers(0, 2, (rows, 1))),
        arguments,
    )
    if tfdist.size() > 1:
        engine = ENGINES[pytestconfig.getoption("engines")](monkeypatch)
    else:
        engine = Engine(rehearsal.any_count(monkeypatch, devices), devices)
    assert_parity(case, engine)
