"""Comparing data with a model's declared inputs, to explain a mismatch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from tfdist.data.batch import Batch, named_leaves, subscript
from tfdist.data.convert import is_text, text_error
from tfdist.errors import InputError, did_you_mean


def symbolic(model: keras.Model, side: str) -> Any:
    """Return `model.input` or `model.output`, or None for a subclassed or unbuilt model."""
    if not getattr(model, f"{side}s", None):
        return None
    if isinstance(model, keras.Sequential):
        tensors = getattr(model, f"{side}s")
        return tensors[0] if len(tensors) == 1 else None
    return getattr(model, side, None)


def declared_inputs(model: keras.Model) -> dict[str, Any]:
    """Return the symbolic inputs by name, in the order in which Keras takes a list of arrays."""
    inputs = symbolic(model, "input")
    if inputs is None or any(map(keras.tree.is_nested, _children(inputs))):
        return {}
    if isinstance(inputs, Mapping):
        return {name: inputs[name] for name in sorted(inputs)}
    return {tensor.name: tensor for tensor in keras.tree.flatten(inputs)}


def paired_inputs(declared: dict[str, Any], x: Any) -> list[tuple[str, Any, Any]]:
    """Return (name in `x`, array, symbolic input) for each input that has a matching array."""
    if isinstance(x, Mapping):
        names = [name for name in declared if x.get(name) is not None]
        return [("x" + subscript(name), x[name], declared[name]) for name in names]
    leaves = keras.tree.flatten(x)
    if len(leaves) != len(declared):
        return []
    given = [each for leaf, each in zip(leaves, declared.values(), strict=True) if leaf is not None]
    return [(*named, tensor) for named, tensor in zip(named_leaves("x", x), given, strict=True)]


def unbatched_ranks(model: keras.Model) -> tuple[int, ...]:
    """Return the inputs' ranks, by which data without a batch axis can be recognised.

    Return () if a rank one lower could be a batch too, since Keras adds a last axis of 1.
    """
    shapes = [tensor.shape for tensor in declared_inputs(model).values()]
    return () if any(shape[-1] == 1 for shape in shapes) else tuple(map(len, shapes))


def refuse_text_for_numbers(declared: dict[str, Any], x: Any, prefix: str) -> None:
    for name, array, tensor in paired_inputs(declared, x):
        if is_text(array) and tensor.dtype != "string":
            raise text_error(array, prefix + name)


def explain_mismatch(model: keras.Model, batch: Batch, prefix: str) -> InputError | None:
    """Return the likely reason that the model refused a batch, or None.

    Call it only after a failure: Keras alone decides what it accepts.
    """
    declared = declared_inputs(model)
    pairs = paired_inputs(declared, batch.x)
    listed = ", ".join(f'"{name}"' for name in declared)
    required = [name for name, tensor in declared.items() if not _is_optional(tensor)]
    if isinstance(batch.x, Mapping):
        for name in (name for name in required if name not in batch.x):
            strays = [key for key in batch.x if key not in declared]
            meant = next(filter(None, (did_you_mean(key, [name]) for key in strays)), "")
            return InputError(
                f'{prefix}x has no key "{name}", which the model needs; it has '
                f"{', '.join(map(repr, batch.x))}. Use the names of the model's inputs: {listed}."
                f"{meant}"
            )
        for name in (name for name in declared if name not in batch.x):
            return InputError(
                f'{prefix}x has no key "{name}". That input is optional, but Keras still needs '
                f'its key. To leave it out, pass "{name}": None.'
            )
    elif declared and not pairs:
        return InputError(
            f"{prefix}x holds {len(keras.tree.flatten(batch.x))} arrays, but the model has "
            f"{len(declared)} inputs. Pass one array for each of {listed}."
        )
    if mismatch := shape_mismatch(model, batch, prefix):
        return mismatch
    for name, array in () if declared else named_leaves("x", batch.x):
        if is_text(array):
            return text_error(array, prefix + name)
    return None


def shape_mismatch(model: keras.Model, batch: Batch, prefix: str) -> InputError | None:
    for name, array, tensor in paired_inputs(declared_inputs(model), batch.x):
        if not _compatible(array.shape[1:], tensor.shape[1:]):
            return InputError(
                f"{prefix}{name} has rows of shape {tuple(array.shape[1:])}, but the model's input "
                f'"{tensor.name}" takes rows of shape {tuple(tensor.shape[1:])}. Pass the '
                "features that the model was built for, or build it for these."
            )
    return None


def _is_optional(tensor: Any) -> bool:
    return bool(tensor._keras_history.operation.optional)


def _children(nest: Any) -> list[Any]:
    if not keras.tree.is_nested(nest):
        return []
    return list(nest.values() if isinstance(nest, Mapping) else nest)


def _compatible(found: Any, declared: Any) -> bool:
    if len(found) != len(declared):  # Keras adds or drops a last axis of size 1
        longer, shorter = sorted([tuple(found), tuple(declared)], key=len, reverse=True)
        if longer[-1] != 1 or len(longer) != len(shorter) + 1:
            return False
    return all(None in (a, b) or a == b for a, b in zip(found, declared, strict=False))
