"""Access to the private parts of Keras that tfdist needs. The parity suite covers each one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the model and all its nested layers. `model.layers` stops at the first level."""
    return list(model._flatten_layers())


def all_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Return the model's optimizer, those that are layers' attributes, and those they wrap."""
    attributes = [value for layer in all_layers(model) for value in vars(layer).values()]
    found = [getattr(model, "optimizer", None), *attributes]
    found += [each.inner_optimizer for each in found if isinstance(each, LossScaleOptimizer)]
    return list({id(each): each for each in found if isinstance(each, keras.Optimizer)}.values())


def weights_cast_to(model: keras.Model, dtype: str) -> list[keras.Variable]:
    """Return the trainable weights that their layers autocast to this dtype."""
    layers = [layer for layer in all_layers(model) if layer.compute_dtype == dtype]
    return [weight for layer in layers for weight in layer._trainable_variables if weight._autocast]


def added_loss(layer: keras.Layer, term: Any) -> bool:
    """Return whether this layer passed `term` to `add_loss` in a stateless scope."""
    return id(term) in layer._loss_ids


def restored_epoch(model: keras.Model) -> int | None:
    """Return the epoch from which BackupAndRestore resumes training, or None."""
    return getattr(model, "_initial_epoch", None)


def profiles_batches(tensorboard: keras.callbacks.TensorBoard) -> bool:
    return bool(tensorboard._should_trace)


def mask_of(output: Any) -> Any:
    if output is None or keras.backend.backend() != "jax":
        return getattr(output, "_keras_mask", None)
    # JAX's arrays take no attributes, so Keras keeps their masks where only layers see them.
    found = []

    def note(x: Any, mask: Any = None) -> Any:
        found.append(mask)
        return x

    _bare_layer(note, lambda _, mask: mask)(output)
    return found[-1]


def _bare_layer(call: Callable[..., Any], compute_mask: Callable[..., Any]) -> keras.Layer:
    return keras.layers.Lambda(call, mask=compute_mask, name="masks", autocast=False)


def logits_of(output: Any) -> Any:
    """Return the input of a sigmoid or softmax, which Keras's cross-entropies prefer, or None."""
    operation = getattr(output, "op", None)
    if not hasattr(output, "_keras_logits") and getattr(operation, "type", "") in _SQUASHING_OPS:
        return output.op.inputs[0]
    return getattr(output, "_keras_logits", None)


_SQUASHING_OPS = ("Sigmoid", "Softmax")


def annotate(output: Any, mask: Any, logits: Any) -> Any:
    """Attach to an output the mask and logits that `mask_of` and `logits_of` read."""
    if mask is not None and keras.backend.backend() == "jax":
        return _bare_layer(lambda x: x, lambda *_: mask)(output)
    if mask is not None:
        output._keras_mask = mask
    if logits is not None:
        output._keras_logits = logits
    return output


def sharding_of(variable: keras.Variable) -> Any:
    return getattr(variable, "_layout", None)


def set_layout(variable: keras.Variable, sharding: Any) -> None:
    """Set the sharding that Keras on JAX applies to whatever is assigned to the variable."""
    variable._layout = sharding


@contextmanager
def methods_replaced(owner: Any, **methods: Any) -> Iterator[None]:
    """Temporarily replace attributes of `owner`, without `setattr`, which Keras would track."""
    own = {name: vars(owner)[name] for name in methods if name in vars(owner)}
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(owner)[name]
        vars(owner).update(own)


@contextmanager
def each_replaced(owners: Sequence[Any], name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Temporarily route each owner's method `name` through `around(method, *arguments)`."""
    with ExitStack() as patches:
        for owner in owners:
            replacement = partial(around, getattr(owner, name))
            patches.enter_context(methods_replaced(owner, **{name: replacement}))
        yield


def without_cudnn_rnns(model: keras.Model) -> AbstractContextManager[None]:
    """Temporarily turn cuDNN off in the model's recurrent layers."""
    return _each_set(model, "use_cudnn", False)


def without_flash_attention(model: keras.Model) -> AbstractContextManager[None]:
    """Temporarily turn flash attention off in each layer.

    Keras's attention layers read the global setting only when they are created.
    """
    return _each_set(model, "_flash_attention", False)


@contextmanager
def _each_set(model: keras.Model, name: str, value: Any) -> Iterator[None]:
    with ExitStack() as changes:
        for layer in (each for each in all_layers(model) if name in vars(each)):
            changes.enter_context(methods_replaced(layer, **{name: value}))
        yield


def weights_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Return the weights that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def slots_of(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Return (weight, slot variable) pairs. Optimizers keep slots by position or by path."""
    weights = weights_of(optimizer)
    slots: dict[int, tuple[keras.Variable, keras.Variable]] = {}
    for name, value in vars(optimizer).items():
        if name in ("_trainable_variables", "_variables"):
            continue
        if isinstance(value, dict):
            value = [value.get(weight.path) for weight in weights]
        if isinstance(value, list | tuple) and len(value) == len(weights):
            for weight, entry in zip(weights, value, strict=True):
                parts = entry if isinstance(entry, list | tuple) else [entry]
                slots |= {id(part): (weight, part) for part in parts}
    return [slots[id(variable)] for variable in optimizer.variables if id(variable) in slots]


@contextmanager
def moments_replaced(layers: Sequence[keras.Layer], moments: Callable[..., Any]) -> Iterator[None]:
    """Have BatchNormalization layers call `moments(layer, inputs, mask)` for their statistics."""
    for layer in layers:
        vars(layer)["_moments"] = partial(moments, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["_moments"]


@contextmanager
def as_if_unscoped(model: keras.Model, default_strategy: Any) -> Iterator[None]:
    """Temporarily make a model from a TensorFlow strategy's scope use only its first replica."""
    optimizers = all_optimizers(model)
    variables = [*model.variables, *model.metrics_variables]
    variables += [variable for optimizer in optimizers for variable in optimizer.variables]
    swaps = [(vars(each), "_distribution_strategy", default_strategy) for each in optimizers]
    swaps += [
        (vars(v), "_value", v._value.values[0]) for v in variables if hasattr(v._value, "values")
    ]
    originals = [attributes[name] for attributes, name, _ in swaps]
    for attributes, name, replacement in swaps:
        attributes[name] = replacement
    try:
        yield
    finally:
        for (attributes, name, _), original in zip(swaps, originals, strict=True):
            attributes[name] = original


def loss_weights(model: keras.Model) -> Any:
    """Return the `loss_weights` that were given to `compile`."""
    return getattr(getattr(model, "_compile_loss", None), "_user_loss_weights", None)


def metrics_to_compile(model: keras.Model) -> list[Any]:
    """Return the metrics given to `compile`, which the model lists only after its first batch."""
    holder = getattr(model, "_compile_metrics", None)
    given = [getattr(holder, f"_user_{name}", None) for name in ("metrics", "weighted_metrics")]
    return [metric for metric in keras.tree.flatten(given) if metric is not None]


def loss_arguments(loss: Any) -> Any:
    """Return a loss's arguments, such as Huber's delta, which Keras 3.13's config leaves out."""
    return getattr(loss, "_fn_kwargs", None)


def metric_axis(metric: keras.Metric) -> Any:
    return getattr(metric, "_fn_kwargs", {}).get("axis", -1)
