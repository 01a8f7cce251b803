"""Running each traced program under a name made from its contents, so that models share it.

TensorFlow optimizes and compiles a function once for each name, and never frees the result.
Nothing public registers or calls a function by name, so this file uses its eager context.
"""

from __future__ import annotations

import hashlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.context import context
from tensorflow.python.framework.config import is_op_determinism_enabled

_KEPT_PROGRAMS = 64
# An op with one of these has state of its own: random draws, a resource, or a Python function.
_OWN_STATE = {"seed2", "shared_name", "token"}
# These differ between two traces of the same step, and do not change what it computes.
_LABELS = {"_user_specified_name", "_gradient_op_type", "_class", "api_implements"}


class Executable:
    """A traced function that can be called with other variables, and on another device."""

    def __init__(self, traced: Any) -> None:
        self.variables: list[tf.Variable] = list(traced.graph.variables)
        self._captures, self._device = list(traced.captured_inputs), None
        self._results = tf.nest.map_structure(_spec, traced.structured_outputs)
        self._flat_results = tf.nest.flatten(self._results, expand_composites=True)
        self._count = len(traced.function_def.signature.output_arg)
        try:
            self._function: Any = _shared(traced.function_def, {})
            _recent.append(self._function)
        except _HasOwnState:
            self._function = traced

    def move(self, device: str, copy_of: Callable[[tf.Variable], tf.Variable]) -> None:
        """Run on this device from now on, with these copies of the variables."""
        handles = {id(variable.handle): copy_of(variable).handle for variable in self.variables}
        self._captures = [handles.get(id(each), each) for each in self._captures]
        self._device = device  # type: ignore[assignment]

    def __call__(self, *arguments: Any) -> Any:
        inputs = [*tf.nest.flatten(arguments, expand_composites=True), *self._captures]
        with tf.device(self._device) if self._device else nullcontext():
            outputs = iter(context().call_function(self._function.name, inputs, self._count) or ())
        flat = [None if spec is None else next(outputs) for spec in self._flat_results]
        return tf.nest.pack_sequence_as(self._results, flat, expand_composites=True)


class _HasOwnState(Exception):
    pass


class _Function:
    """A registered function. It stays registered, with its callees, while this object lives."""

    def __init__(self, name: str, definition: Any, callees: Mapping[str, _Function]) -> None:
        self.name, self._callees = name.encode(), list(callees.values())
        renamed = type(definition)()
        renamed.CopyFrom(definition)
        renamed.signature.name = name
        for node in renamed.node_def:
            for called in _functions_in(node.attr):
                called.name = callees[called.name].name
        context().add_function_def(renamed)
        weakref.finalize(self, context().remove_function, name).atexit = False


_registered: weakref.WeakValueDictionary[str, _Function] = weakref.WeakValueDictionary()
# The next model is often built only after the last one has gone.
_recent: deque[_Function] = deque(maxlen=_KEPT_PROGRAMS)


def _shared(definition: Any, known: dict[str, _Function]) -> _Function:
    """Return the registered function that computes the same. `known` caches by original name."""
    callees = {}
    for node in definition.node_def:
        if not _OWN_STATE.isdisjoint(node.attr):
            raise _HasOwnState
        for called in _functions_in(node.attr):
            if called.name not in known:
                known[called.name] = _shared(context().get_function_def(called.name), known)
            callees[called.name] = known[called.name]
    digest = hashlib.sha256(repr(_compiler_settings()).encode())
    for part in _contents(definition, callees):
        digest.update(repr(part).encode())
    name = f"tfdist_{digest.hexdigest()[:32]}"
    function = _registered.get(name)
    if function is None or not context().has_function(name):  # the context may have been reset
        function = _registered[name] = _Function(name, definition, callees)
    return function


def _contents(definition: Any, callees: Mapping[str, _Function]) -> Iterator[Any]:
    """Yield all that a function consists of, with numbers in place of its nodes' names."""
    signature = definition.signature
    numbers = {each.name: n for n, each in enumerate([*signature.input_arg, *definition.node_def])}

    def source(edge: str) -> tuple[int, str]:
        name, _, output = edge.removeprefix("^").partition(":")
        return numbers[name], output

    def attributes(values: Any) -> list[Any]:
        return [(name, value_of(values[name])) for name in sorted(values) if name not in _LABELS]

    def value_of(value: Any) -> Any:
        if called := _functions_in({"": value}):
            return [(callees[each.name].name, attributes(each.attr)) for each in called]
        data = value.SerializeToString(deterministic=True)
        return data if len(data) < 64 else hashlib.sha256(data).digest()

    yield attributes(definition.attr), signature.is_stateful
    for index, each in enumerate(signature.input_arg):
        described = definition.arg_attr[index].attr if index in definition.arg_attr else {}
        yield each.type, [h.SerializeToString() for h in each.handle_data], attributes(described)
    for node in definition.node_def:
        data = [source(edge) for edge in node.input if not edge.startswith("^")]
        after = sorted(source(edge) for edge in node.input if edge.startswith("^"))
        yield node.op, node.device, data, after, attributes(node.attr)
    yield [source(definition.ret[each.name]) for each in signature.output_arg]
    yield sorted(map(source, definition.control_ret.values()))


def _functions_in(attributes: Any) -> list[Any]:
    found: list[Any] = []
    for value in attributes.values():
        found += [value.func] if value.HasField("func") else value.list.func
    return found


def _compiler_settings() -> tuple[Any, ...]:
    return (
        is_op_determinism_enabled(),
        tf.config.experimental.tensor_float_32_execution_enabled(),
        tf.config.optimizer.get_jit(),
        tf.config.optimizer.get_experimental_options(),
    )


def _spec(result: Any) -> Any:
    return None if result is None else tf.type_spec_from_value(result)
