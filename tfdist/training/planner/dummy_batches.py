"""Synthetic rows for planning a model without data. Only their shapes matter."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import Batch
from tfdist.errors import InputError
from tfdist.model.calls import call_model
from tfdist.model.inputs import declared_inputs, symbolic
from tfdist.model.lazy import lazy
from tfdist.model.refusal import model_errors

# Guesses at a target row's shape, given the output's. The last is a (time, event) pair.
_LIKE_OUTPUT, _LABELS = (lambda shape: shape), (lambda shape: shape[:-1])
_GUESSES = (_LIKE_OUTPUT, _LABELS, lambda _: (1,), lambda _: (2,))


def dummy_batches(model: keras.Model, input_shape: Any) -> Iterator[Batch]:
    """Yield candidate one-row batches, the likeliest first.

    If the caller can use none, the input shape may be at fault, so it is checked by a trace.
    """
    inputs, outputs = _input_specs(model, input_shape), symbolic(model, "output")
    if outputs is not None and _is_whole(outputs):
        yield from _likely_rows(model, inputs, outputs)
    elif outputs is not None and (inferred := _inferred_outputs(model, inputs)) is not None:
        yield from _likely_rows(model, inputs, inferred)
        _traced_outputs(model, inputs)
    else:
        yield from _likely_rows(model, inputs, _traced_outputs(model, inputs))


def _input_specs(model: keras.Model, input_shape: Any) -> Any:
    """Return symbolic inputs of one row, with every size known."""
    declared = symbolic(model, "input")
    given = _shapes(input_shape)
    if declared is None:
        if given is None:
            raise InputError(
                "The model does not declare its inputs. Pass the shape of one row, as in "
                "input_shape=(28, 28, 1), or a list or dict of them for several inputs."
            )
        return keras.tree.map_shape_structure(lambda shape: keras.KerasTensor((1, *shape)), given)
    tensors = keras.tree.flatten(declared)
    shapes = _shape_of_each(model, tensors, given)
    return keras.tree.pack_sequence_as(declared, list(map(_filled_in, tensors, shapes)))


def _is_whole(outputs: Any) -> bool:
    return all(None not in tensor.shape[1:] for tensor in keras.tree.flatten(outputs))


def _inferred_outputs(model: keras.Model, inputs: Any) -> Any:
    """Return the output specs if the layers declare every size, or None.

    This saves a large model a trace of several seconds.
    """
    # A trace will meet the same error, and report it. Keras wraps some in a RuntimeError.
    with suppress(RuntimeError, *model_errors()), lazy():
        if _is_whole(outputs := model.compute_output_spec(inputs)):
            return outputs
    return None


def _traced_outputs(model: keras.Model, inputs: Any) -> Any:
    """Return the output specs from a trace, which builds the model without allocating weights."""

    class Forward(keras.Operation):
        def call(self, x: Any) -> Any:
            return call_model(model, x, True)

    try:
        with lazy():
            return Forward().compute_output_spec(inputs)
    except Exception as error:  # the user's layers may raise anything
        shapes = ", ".join(str(tensor.shape[1:]) for tensor in keras.tree.flatten(inputs))
        raise InputError(
            f"The model cannot take rows of shape {shapes}. Pass the shape of one row, without "
            f"the batch's axis, as input_shape. {type(error).__name__}: {error}"
        ) from error


def _likely_rows(model: keras.Model, inputs: Any, outputs: Any) -> Iterator[Batch]:
    """Yield a row for each guess at the targets' shape, since a loss does not declare it."""
    x, flat = keras.tree.map_structure(_row, inputs), keras.tree.flatten(outputs)
    if model.loss is None:
        yield Batch(x)
    losses, seen = _loss_of_each(model, outputs), set()
    for guess in _GUESSES:
        targets = [_target(output, loss, guess) for output, loss in zip(flat, losses, strict=True)]
        row = Batch(x, keras.tree.pack_sequence_as(outputs, targets))
        if row.layout not in seen:
            seen.add(row.layout)
            yield row


def repeated(example: Batch, rows: int) -> Batch:
    """Return `rows` rows, cycling through the example's."""
    return example.map(lambda array: array[np.arange(rows) % len(array)])


def _shapes(given: Any) -> Any:
    """Check `input_shape`, and return it as a tuple of sizes, or a list or dict of those."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {name: _shape(shape) for name, shape in given.items()}
    several = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
    return list(map(_shape, given)) if several else _shape(given)


def _shape(given: Any) -> tuple[int, ...]:
    def is_size(size: Any) -> bool:
        return isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) > 0

    if not isinstance(given, list | tuple) or not all(map(is_size, given)):
        raise InputError(
            f"input_shape holds {given!r}. Pass the sizes of one row, without the batch's axis, as "
            "in (1024,) or (28, 28, 1)."
        )
    return tuple(map(int, given))


def _shape_of_each(model: keras.Model, tensors: list[Any], given: Any) -> list[Any]:
    if not isinstance(given, dict | list):
        open_sizes = [None in tensor.shape[1:] for tensor in tensors]
        return [given if is_open or not any(open_sizes) else None for is_open in open_sizes]
    names = list(declared_inputs(model)) or [tensor.name for tensor in tensors]
    if isinstance(given, list) and len(given) == len(names):
        return given
    if isinstance(given, dict) and given.keys() <= set(names):
        return list(map(given.get, names))
    raise InputError(
        f"input_shape is {given}, but the model's inputs are {', '.join(map(repr, names))}. Pass "
        "a list with a shape for each, or a dict by these names."
    )


def _filled_in(tensor: Any, shape: tuple[int, ...] | None) -> Any:
    declared = tuple(tensor.shape[1:])
    if tensor.sparse or getattr(tensor, "ragged", False):
        raise InputError(
            f'The input "{tensor.name}" is sparse or ragged, so its size depends on the data. '
            "Plan the model with a dense input."
        )
    if shape is None and None in declared:
        raise InputError(
            f'The input "{tensor.name}" takes rows of shape {declared}, which leaves a size open. '
            f"Pass that of your data, as in input_shape={tuple(n or 128 for n in declared)}."
        )
    shape = declared if shape is None else shape
    if len(shape) != len(declared) or any(
        d not in (None, s) for d, s in zip(declared, shape, strict=True)
    ):
        raise InputError(
            f'input_shape is {shape}, but the input "{tensor.name}" takes rows of shape '
            f"{declared}. Pass the shape of one row, without the batch's axis."
        )
    return keras.KerasTensor((1, *shape), tensor.dtype)


def _row(tensor: Any) -> np.ndarray:
    """Make up values for one input. Integers are 1: a valid id in any vocabulary, and unmasked."""
    if tensor.dtype == "string":
        return np.full(tensor.shape, "text")
    if keras.backend.is_float_dtype(tensor.dtype):
        return np.random.default_rng(0).random(tensor.shape, "float32")
    return np.ones(tensor.shape, tensor.dtype)


def _loss_of_each(model: keras.Model, outputs: Any) -> list[Any]:
    count, losses = len(keras.tree.flatten(outputs)), model.loss
    if isinstance(losses, Mapping):
        keyed = isinstance(outputs, Mapping)
        names = sorted(outputs) if keyed else getattr(model, "output_names", None) or list(losses)
        losses = list(map(losses.get, names))
    flat = keras.tree.flatten(losses)
    return flat if len(flat) == count else flat[:1] * count


def _target(output: Any, loss: Any, guess: Any) -> np.ndarray | None:
    if output is None:
        return None
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    if "sparse" in name.casefold():
        guess = _LABELS
    shape = guess(tuple(size or 1 for size in output.shape[1:]))
    return np.zeros((1, *shape), "int32" if guess is _LABELS else "float32")
