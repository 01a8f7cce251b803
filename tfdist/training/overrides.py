"""Honouring a model's own `fit`, `evaluate` or `predict`, such as a KerasHub task's.

The override runs as it is written. Where it calls Keras's method, tfdist runs instead.
"""

from __future__ import annotations

import inspect
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from types import CodeType
from typing import Any

import keras

from tfdist.errors import Finding, InputError, findings_of, warn
from tfdist.model.calls import overrides

_STEPS = {"fit": "train", "evaluate": "test", "predict": "predict"}


@dataclass
class Route:
    """A redirection of one model's calls of a Keras method to `target`."""

    model: keras.Model
    method: str
    target: Callable[..., Any]
    taken: bool = False
    # Whether another model's call of the method ends the block, as it must in a check.
    stops_others: bool = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.taken = True
        token = _route.set(None)  # a callback's own calls go where they usually do
        try:
            return self.target(*arguments, **keywords)
        finally:
            _route.reset(token)


_route: ContextVar[Route | None] = ContextVar("route", default=None)
_lock = threading.Lock()
_open_routes: Counter[str] = Counter()
_replaced: dict[str, Any] = {}


def call_through_override(
    function: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Call tfdist's `fit`, `evaluate` or `predict`, through the model's override if it has one."""
    method = function.__name__
    if route := _route_of(model, method):  # the override calls tfdist itself
        return route(*arguments, **keywords)
    if not has_override(model, method):
        return function(model, *arguments, **keywords)
    refuse_overrides(model, method)
    ours = _take_own(function, keywords)

    def target(*passed_on: Any, **by_name: Any) -> Any:
        return function(model, *passed_on, **by_name | ours)

    with routed(model, method, target) as route:
        result = getattr(model, method)(*arguments, **keywords)
    if not route.taken:
        warn(
            f"{type(model).__name__}.{method} has returned without calling `super().{method}`, so "
            "it ran as it does without tfdist, and tfdist's own arguments had no effect."
        )
    return result


def check_through_override(
    fit: Callable[..., Any],
    check: Callable[..., list[Finding]],
    model: Any,
    x: Any,
    y: Any,
    **keywords: Any,
) -> list[Finding]:
    """Run the model's own `fit` up to its call of Keras's, and `check` that call's arguments."""
    try:
        if isinstance(model, keras.Model):
            refuse_overrides(model, "fit")
    except InputError as error:
        return list(findings_of(error))
    if x is None or isinstance(x, Iterator) or not has_override(model, "fit"):
        return check(x, y, **keywords)
    ours, findings = _take_own(fit, keywords), []

    def stop(*passed_on: Any, **by_name: Any) -> None:
        findings.extend(check(*passed_on, **by_name | ours))
        raise _Reached

    with suppress(_Reached), routed(model, "fit", stop) as route:
        route.stops_others = True
        model.fit(*([x] if y is None else [x, y]), **keywords)
    if not route.taken:
        cause = f"{type(model).__name__}.fit did not call `super().fit`, so tfdist would not run."
        findings.append(Finding("caution", "warning", cause, "Call that, or `tfdist.fit`, there."))
    return findings


def _take_own(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the arguments that tfdist has and Keras has not."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    return {name: keywords.pop(name) for name in names if name in keywords}


class _Reached(BaseException):
    """Raised to stop an override at its call of `fit`. `except Exception` does not catch it."""


def has_override(model: Any, method: str) -> bool:
    """Return whether the model overrides `method` with work that has yet to be done."""
    if not (isinstance(model, keras.Model) and overrides(model, method)):
        return False
    return not (_adds_nothing(model, method) or _is_running(model, method))


def refuse_overrides(model: keras.Model, method: str) -> None:
    """Refuse a model whose override replaces Keras's loop, which leaves tfdist nothing to run."""
    name, builder = type(model).__name__, f"make_{_STEPS[method]}_function"
    if has_override(model, method) and not _mentions(_code_of(model, method), method):
        raise InputError(
            f"{name} overrides {method} and does not call `super().{method}` there, so tfdist has "
            f"no loop to run. Call that, or `tfdist.{method}(self, ...)`, in the method itself; or "
            f"do what it adds beforehand, and set `{name}.{method} = keras.Model.{method}`."
        )
    if overrides(model, builder):
        raise InputError(
            f"{name} overrides {builder}, which tfdist.{method} does not call, so the result could "
            f"differ from Keras's. Override {_STEPS[method]}_step instead, and set "
            f"`{name}.{builder} = keras.Model.{builder}`."
        )


@contextmanager
def routed(model: keras.Model, method: str, target: Callable[..., Any]) -> Iterator[Route]:
    """Send this model's calls of a `keras.Model` method to `target`, in this block and thread."""
    route = Route(model, method, target)
    with _lock:
        if not _open_routes[method]:
            _replaced[method] = vars(keras.Model).get(method)
            setattr(keras.Model, method, _dispatcher(method, getattr(keras.Model, method)))
        _open_routes[method] += 1
    token = _route.set(route)
    try:
        yield route
    finally:
        _route.reset(token)
        with _lock:
            _open_routes[method] -= 1
            if not _open_routes[method]:
                delattr(keras.Model, method)
                if own := _replaced.pop(method):
                    setattr(keras.Model, method, own)


def _dispatcher(method: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def dispatch(self: keras.Model, *arguments: Any, **keywords: Any) -> Any:
        route, current = _route_of(self, method), _route.get()
        if route is None and current and current.stops_others and current.method == method:
            raise _Reached
        return route(*arguments, **keywords) if route else stock(self, *arguments, **keywords)

    return dispatch


def _route_of(model: Any, method: str) -> Route | None:
    route = _route.get()
    return route if route and route.model is model and route.method == method else None


def _code_of(model: keras.Model, method: str) -> CodeType | None:
    return getattr(inspect.unwrap(getattr(model, method)), "__code__", None)


def _mentions(code: Any, name: str) -> bool:
    """Return whether the code, or a function inside it, uses an attribute of this name."""
    if not isinstance(code, CodeType):
        return False
    return name in code.co_names or any(_mentions(inner, name) for inner in code.co_consts)


def _is_running(model: keras.Model, method: str) -> bool:
    """Return whether the model's override of `method` is already on the call stack."""
    code = _code_of(model, method)
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
    return any(value is model for frame in frames for value in frame.f_locals.values())


def _adds_nothing(model: keras.Model, method: str) -> bool:
    """Return whether the override is KerasHub's, which only preprocesses, with no preprocessor."""
    methods = getattr(model, method), getattr(model, "preprocess_samples", None)
    from_hub = all(getattr(each, "__module__", "").startswith("keras_hub.") for each in methods)
    return from_hub and getattr(model, "preprocessor", True) is None
