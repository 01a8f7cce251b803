"""Models whose rows affect one another in ways that a few sample rows would not show."""

import keras
from keras import layers, ops, optimizers

from tests.parity.models import compiled
from tests.parity.oracle import Case
from tests.support import FEATURES, mlp, regression

X, Y = regression(43)
# The data begins with rows that are equal, small, negative and unmasked, as sorted data may.
X[:8] = -0.25


class Apply(layers.Layer):
    def __init__(self, function, **arguments):
        super().__init__(**arguments)
        self.function = function

    def call(self, x):
        return self.function(x)


class AddLoss(Apply):
    def call(self, x):
        self.add_loss(self.function(x))
        return x


class WithState(layers.Layer):
    """Has one non-trainable number, which starts at zero."""

    def build(self, shape):
        self.state = self.add_weight((), "zeros", trainable=False, name="state")


def over_rows(x):
    return ops.mean(x, axis=0, keepdims=True)


class Positions(layers.Layer):
    """Adds an embedding that every row shares, so that its gradient is sparse and has no rows."""

    def build(self, shape):
        self.table = layers.Embedding(shape[1] + 2, shape[2])
        self.table.build()

    def call(self, x):
        return x + self.table(ops.arange(x.shape[1]))


def sparsity(x):
    """The divergence of each unit's mean activity from a tenth."""
    activity = over_rows(ops.sigmoid(x))
    return -0.1 * ops.sum(0.1 * ops.log(activity) + 0.9 * ops.log1p(-activity))


def balance(x):
    usage = over_rows(ops.softmax(x))
    return ops.sum(usage * ops.log(usage))


def masked_mean(x):
    counted = ops.cast(x[:, :1] < 0.1, x.dtype)
    return 0.1 * ops.sum(counted * ops.square(x)) / ops.maximum(ops.sum(counted), 1.0)


class GatedCentring(WithState):
    def call(self, x):
        return x - self.state * over_rows(x)


class GatedPenalty(WithState):
    """A mean while the gate is shut, and a mean plus a sum once it opens."""

    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.abs(x)) + 0.01 * self.state * ops.sum(ops.square(x)))
        return x


class OpenGates(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        for layer in self.model.layers:
            if isinstance(layer, WithState):
                layer.state.assign(epoch / 2)


class RunningMax(WithState):
    def call(self, x, training=False):
        if training:
            self.state.assign(ops.maximum(self.state, ops.max(x)))
        return x / (1 + self.state)


class OutlierCount(WithState):
    def call(self, x, training=False):
        if training:
            self.state.assign_add(ops.sum(ops.cast(ops.abs(x) > 1.5, "float32")))
        return x


def centre_gradient(x):
    return x + (ops.stop_gradient(over_rows(x)) - over_rows(x))


@ops.custom_gradient
def clip_gradient(x):
    def backward(*arguments, upstream=None):
        gradient = arguments[0] if upstream is None else upstream
        return gradient * 0.1 / ops.maximum(ops.sqrt(ops.sum(ops.square(gradient))), 0.1)

    return x, backward


def quantise(x):
    """Rounds to 15 levels that span the whole tensor, and passes the gradient straight through."""
    step = ops.max(ops.abs(x)) / 7
    return x + ops.stop_gradient(step * ops.round(x / step) - x)


class Experts(layers.Layer):
    """Each of three experts serves the first four rows that choose it."""

    def build(self, shape):
        self.router = self.add_weight((shape[-1], 3), name="router")
        self.kernels = self.add_weight((3, shape[-1], shape[-1]), name="kernels")

    def call(self, x):
        scores = ops.softmax(ops.matmul(x, self.router))
        wanted = ops.one_hot(ops.argmax(scores, axis=-1), 3)
        served = ops.where(ops.cumsum(wanted, axis=0) <= 4, wanted * scores, 0.0)
        return x + ops.einsum("re,reo->ro", served, ops.einsum("ri,eio->reo", x, self.kernels))


def _regressor(*stack, optimizer="sgd"):
    model = keras.Sequential([keras.Input((FEATURES,)), *stack, layers.Dense(1)])
    return compiled(model, optimizer, "mse")


def _positions():
    tokens = [layers.Reshape((FEATURES, 1)), layers.Dense(4), Positions(name="positions")]
    head = [layers.Dense(4, "tanh"), layers.Flatten()]
    return _regressor(*tokens, *head, optimizer=optimizers.Adam(0.01))


def _with(*middle):
    return mlp(*middle, optimizer=optimizers.SGD(0.1))


def _case(build, **arguments):
    return Case(build, (X, Y), {"batch_size": 16, "epochs": 3, **arguments}, by_position=True)


MIXING: dict[str, Case] = {
    "a position embedding under Adam": _case(_positions),
    "penalties on means over the batch": _case(
        lambda: _with(*(AddLoss(f, name=f.__name__) for f in (sparsity, balance, masked_mean)))
    ),
    "gates that a callback opens": _case(
        lambda: _with(GatedPenalty(name="penalty"), GatedCentring(name="centring")),
        callbacks=[OpenGates()],
    ),
    "a counter and a running max": _case(
        lambda: _regressor(
            OutlierCount(name="count"), RunningMax(name="max"), layers.Dense(8, "tanh")
        )
    ),
    "gradients that mix rows": _case(
        lambda: _with(
            Apply(centre_gradient, name="centre"),
            layers.Dense(8, "tanh"),
            Apply(clip_gradient, name="clip"),
        )
    ),
    "quantisation and experts with a capacity": _case(
        lambda: _with(Apply(quantise, name="quantise"), Experts(name="experts"))
    ),
}
