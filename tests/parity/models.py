"""The models of the parity suite that take more than a line."""

import importlib

import keras
from keras import layers, ops

from tests.support import FEATURES, ON_TENSORFLOW, mlp, two_output_model
from tfdist.survival import DeepHit, DeepHitLoss


class Penalty(layers.Layer):
    """Adds a mean, a sum and a vector over rows to the loss, and tracks a metric of its own."""

    def __init__(self, tracks=ON_TENSORFLOW):  # on JAX, Keras cannot update a metric in `call`
        super().__init__()
        self.tracks = tracks
        self.energy = keras.metrics.Mean(name="energy")
        self.level = keras.metrics.Mean(name="level")

    def call(self, x):
        self.add_loss(0.1 * keras.losses.MeanSquaredError()(ops.zeros_like(x), x))
        self.add_loss(0.01 * ops.sum(ops.abs(x)))
        self.add_loss(0.01 * ops.mean(ops.exp(x), axis=1))
        if self.tracks:
            self.energy.update_state(ops.square(x))
            self.level.update_state(ops.mean(ops.abs(x)))
        return x


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.penalty = layers.Dense(6, "tanh"), Penalty()
        self.heads = {"time-output": layers.Dense(1), "event-output": layers.Dense(1, "sigmoid")}

    def call(self, x, training=False):
        hidden = self.penalty(self.hidden(x))
        return {name: head(hidden) for name, head in self.heads.items()}


class Autoencoder(Subclassed):
    """Its loss needs the inputs, and the terms of one particular layer."""

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        error = ops.mean(ops.square(y_pred["time-output"] + y_pred["event-output"] - x[:, :1]))
        return error + 0.5 * sum(ops.sum(term) for term in self.penalty.losses)


def compiled(model, *arguments, **keywords):
    model.compile(*arguments, **keywords)
    return model


def contrastive_loss(labels, embeddings):
    unit = ops.normalize(embeddings)
    similarity = ops.log_softmax(unit @ ops.transpose(unit) / 0.5)
    return -ops.mean(similarity * ops.cast(ops.equal(labels, ops.transpose(labels)), "float32"), 1)


def deephit():
    return compiled(DeepHit(num_causes=2, num_bins=4, dropout=0.0), "sgd", DeepHitLoss())


def several_inputs(nest):
    left, right = keras.Input((2,), name="left"), keras.Input((FEATURES - 2,), name="right")
    hidden = layers.Dense(4, "tanh")(layers.Concatenate()([left, right]))
    inputs = {"left": left, "right": right} if nest is dict else nest([left, right])
    outputs = (layers.Dense(1, name="first")(hidden), layers.Dense(1, name="second")(hidden))
    model = keras.Model(inputs, outputs)
    return compiled(model, "rmsprop", ["mse", "mae"], [1.0, 0.3], metrics=[["mae"], ["mse"]])


def tagger(optimizer="adam", middle=lambda: [], **compile_arguments):
    """A label for each token of a padded sequence."""
    embedding = layers.Embedding(12, 4, mask_zero=True)
    stack = [keras.Input((None,), dtype="int32"), embedding, *middle(), layers.Dense(3, "softmax")]
    loss = "sparse_categorical_crossentropy"
    return compiled(
        keras.Sequential(stack), optimizer, loss, metrics=["accuracy"], **compile_arguments
    )


def regularized_embedding():
    embedding = layers.Embedding(12, 4, embeddings_regularizer=keras.regularizers.L2(0.01))
    stack = [keras.Input((6,), dtype="int32"), embedding, layers.Flatten(), layers.Dense(1)]
    return compiled(keras.Sequential(stack), "adagrad", "mse")


def string_lookup():
    colour, size = keras.Input((1,), dtype="string", name="colour"), keras.Input((1,), name="size")
    if ON_TENSORFLOW:
        ids = layers.StringLookup(vocabulary=["red", "green", "blue"])(colour)
    else:  # Keras has no lookup without TensorFlow, and the text is refused before this runs
        ids = layers.Lambda(lambda text: text, output_shape=(1,))(colour)
    hidden = layers.Concatenate()([layers.Flatten()(layers.Embedding(4, 3)(ids)), size])
    return compiled(
        keras.Model({"colour": colour, "size": size}, layers.Dense(1)(hidden)), "adam", "mse"
    )


def convolutional():
    stack = [keras.Input((6, 6, 2)), layers.Conv2D(3, 3), layers.BatchNormalization()]
    stack += [layers.GlobalMaxPooling2D(), layers.Dense(1)]
    return compiled(keras.Sequential(stack), "sgd", "mse")


def max_pooled(jit_compile=False):
    """On a CPU, XLA makes stock Keras lose this gradient."""
    stack = [keras.Input((16, 3)), layers.Dense(3), layers.LayerNormalization()]
    model = keras.Sequential([*stack, layers.GlobalMaxPooling1D(), layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=jit_compile)
    return model


def frozen():
    frozen_layers = [layers.BatchNormalization(trainable=False), layers.Dense(4, trainable=False)]
    return mlp(*frozen_layers, optimizer=keras.optimizers.AdamW(0.01, weight_decay=0.1))


def constrained_and_excluded():
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=0.2)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return mlp(
        layers.Dense(4, kernel_constraint=keras.constraints.MaxNorm(0.5)), optimizer=optimizer
    )


def saturated(activation):
    """So sure of wrong answers that a loss on clipped probabilities would have no gradient."""
    start = keras.initializers.RandomNormal(stddev=15.0, seed=1)
    front = layers.Dense(FEATURES, kernel_initializer="identity")
    stack = [keras.Input((FEATURES,)), front, layers.Dense(1, kernel_initializer=start), activation]
    return compiled(keras.Sequential(stack), "sgd", "binary_crossentropy")


def raw_sigmoid():
    framework = importlib.import_module("tensorflow" if ON_TENSORFLOW else "jax")
    return layers.Lambda(framework.nn.sigmoid, output_shape=(1,))


def output_without_loss(**compile_arguments):
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=0.2)
    return two_output_model(optimizer, loss=["mse", None], **compile_arguments)


def float16_product():
    """A row's gradient is x * y. There is no loss scale to skip a step that overflows."""
    product = layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16")
    second_stage = layers.Dense(1, kernel_initializer="ones", trainable=False)
    model = keras.Sequential([keras.Input((1,)), product, second_stage])
    model.compile(keras.optimizers.SGD(2.0**-16), lambda y, predicted: 8 * y * predicted)
    return model


def with_policy(policy, optimizer, **compile_arguments):
    keras.config.set_dtype_policy(policy)
    stack = [keras.Input((FEATURES,)), layers.Dense(8, "tanh"), layers.Dense(1, dtype="float32")]
    return compiled(keras.Sequential(stack), optimizer, "mse", **compile_arguments)
