"""Proving from a model's jaxpr, forward and backward, that micro-batches add up to the batch."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun

from tfdist.data.batch import Batch
from tfdist.engines.jax.equations import all_equations
from tfdist.engines.jax.row_flow import NotProven, RowDependence, RowFlow
from tfdist.model.batch_norm import fixed_statistics
from tfdist.model.calls import overrides
from tfdist.model.forward import PureModel, is_seed
from tfdist.model.refusal import DATA_ERRORS
from tfdist.model.splitting import Merge, SplitRules
from tfdist.model.watching import calls_watched, name_of
from tfdist.planning.splitting import Unproven

# By `RowDependence.power`.
_MERGES: dict[int, Merge] = {0: "mean", 1: "sum"}
# JAX adds or omits these around an axis of length one.
_LAYOUT = {"broadcast_in_dim", "jit", "reshape", "slice", "squeeze", "transpose"}


class _Trace(NamedTuple):
    rows: int
    # From the variables, x and one unknown number, to a `Forward` and the weights' gradients.
    jaxpr: Any
    results: Any


def prove_split_rules(
    pure: PureModel, example: Batch, training: bool, sizes: Collection[int] = ()
) -> SplitRules:
    """Return how micro-batches' losses and updates combine, or the op that keeps the batch whole.

    Python code may branch on the batch size, so the proof is for the numbers of rows that it
    traces: the example's, two, three, and `sizes`. It reads no value of the data or of a variable.
    BatchNormalization passes, since in micro-batches it is meant to take the statistics of each.
    """
    proof = _Proof(pure, example)
    try:
        by_row = all(each.shape[:1] == (example.rows,) for each in jax.tree.leaves(example.x))
        proof.require(by_row, "an input without one entry for each row")
        counts = sorted({2, 3, example.rows, *sizes}, reverse=True)
        traces = [proof.trace_forward(rows, training) for rows in counts]
        single = traces.pop() if counts[-1] == 1 else None
        rules = proof.read_rules(traces)
        if single:
            proof.compare_single_row(single, traces[0])
        if training:  # a custom gradient may bring another forward pass, too
            backward = proof.read_rules([proof.trace_backward(each, rules) for each in traces])
            proof.require(backward == rules, "a custom gradient with its own forward pass")
        return rules
    except NotProven as error:
        return SplitRules(error.args[0])


class _Proof:
    """The steps of a proof. Each raises NotProven if it fails."""

    def __init__(self, pure: PureModel, example: Batch) -> None:
        self._pure, self._x = pure, example.x
        self._model = name_of(pure.model)
        self._owners = {_mark(layer): name_of(layer) for layer in pure.layers}
        # The layers whose `call` has begun and not returned.
        self._calling: list[keras.Layer] = []

    def require(self, holds: bool, op: str, owner: str | None = None) -> None:
        if not holds:
            raise NotProven(Unproven(owner or self._model, op))

    def trace_forward(self, rows: int, training: bool) -> _Trace:
        pure = self._pure

        def reduced(term: Any, layer: keras.Layer) -> Any:
            if jnp.ndim(term) and overrides(pure.model, "compute_loss"):  # which need not sum it
                op = "an add_loss term that is neither a scalar nor one entry for each row"
                self.require(len(term) == rows, op, name_of(layer))
                return term
            with jax.named_scope(_mark(layer)):
                return jnp.sum(term)

        def passes(values: list[Any], x: Any, _: Any) -> Any:
            forward = pure.forward(values, x, training)
            by_row = all(jnp.shape(each)[:1] == (rows,) for each in jax.tree.leaves(forward[:3]))
            self.require(by_row, "an output without one entry for each row")
            terms = {
                key: reduced(term, pure.layers[key[0]]) for key, term in forward.losses.items()
            }
            return forward._replace(losses=terms), []

        with fixed_statistics(pure.layers), self._layers_named():
            return self._trace(rows, passes)

    def trace_backward(self, trace: _Trace, rules: SplitRules) -> _Trace:
        trained = [self._pure.positions[id(each)] for each in self._pure.model.trainable_variables]

        def passes(values: list[Any], x: Any, unknown: Any) -> Any:
            def objective(weights: list[Any]) -> Any:
                state = dict(enumerate(values)) | dict(zip(trained, weights, strict=True))
                flat = jaxpr_as_fun(trace.jaxpr)(*state.values(), *jax.tree.leaves(x), unknown)
                forward, _ = jax.tree.unflatten(jax.tree.structure(trace.results), flat)
                terms = list(map(jnp.sum, jax.tree.leaves((forward.outputs, forward.logits))))
                # A micro-batch weighs a mean by its share of the rows.
                terms += [
                    jnp.sum(term) * (float(trace.rows) if rules.losses[key] == "mean" else 1)
                    for key, term in forward.losses.items()
                ]
                return unknown * sum(term.astype("float32") for term in terms), forward

            return jax.grad(objective, has_aux=True)([values[index] for index in trained])[::-1]

        return self._trace(trace.rows, passes)

    def compare_single_row(self, single: _Trace, other: _Trace) -> None:
        """Require a one-row trace to do the same arithmetic as `other`. JAX's layout ops differ."""
        steps = (
            [each for each in all_equations(trace.jaxpr) if each.primitive.name not in _LAYOUT]
            for trace in (single, other)
        )
        for own, theirs in zip_longest(*steps):
            same = own and theirs and own.primitive is theirs.primitive
            same = same and all(
                any(np.allclose(a.val * np.float64(other.rows) ** p, b.val) for p in (0, 1, -1))
                for a, b in zip(own.invars, theirs.invars, strict=False)
                if isinstance(a, Literal) and isinstance(b, Literal) and not np.isnan(a.val).any()
            )
            owner = self._owner(own or theirs) or self._owner(theirs or own)
            self.require(same, "a special case for a batch of one row", owner)

    def read_rules(self, traces: list[_Trace]) -> SplitRules:
        pure = self._pure
        nesting: Any = jax.tree.structure(traces[0].results)
        branch = Unproven(self._model, "a branch on the batch size")
        self.require(all(nesting == jax.tree.structure(each.results) for each in traces), branch.op)
        inputs = [
            RowDependence(variable=index, seeded=is_seed(v))
            for index, v in enumerate(pure.variables)
        ]
        inputs += [RowDependence()] * (len(jax.tree.leaves(self._x)) + 1)
        reader = RowFlow([trace.rows for trace in traces], self._owner)
        flows = reader.follow([trace.jaxpr for trace in traces], inputs, branch)
        forward, gradients = jax.tree.unflatten(nesting, flows)

        def check(flow: RowDependence, fits: bool, what: str) -> None:
            if flow.unproven or not fits:
                raise NotProven(flow.unproven or flow.cause or Unproven(self._model, what))

        rules = SplitRules()
        for flow in jax.tree.leaves(forward[:3]):
            check(flow, flow.plain, "an output")
        for key, flow in forward.losses.items():
            joined = traces[0].results[0].losses[key].ndim > 0
            check(flow, flow.plain if joined else flow.power == 0 or flow.is_sum, "add_loss")
            rules.losses[key] = "join" if joined else _MERGES[flow.power]
        for index, flow in forward.updates.items():
            counts = flow.power == 1 and flow.variable == index
            check(flow, flow.power == 0 or counts, f'the update of "{pure.variables[index].path}"')
            rules.updates[index] = _MERGES[flow.power]
        for flow in gradients:
            check(flow, flow.zero or flow.is_sum, "a gradient that is no sum over rows")
        return rules

    def _trace(self, rows: int, function: Callable[..., Any]) -> _Trace:
        def spec(shape: tuple[int, ...], dtype: Any) -> Any:
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))

        values = [spec(variable.shape, variable.dtype) for variable in self._pure.variables]
        x = jax.tree.map(lambda array: spec((rows, *array.shape[1:]), array.dtype), self._x)
        try:
            traced = jax.make_jaxpr(function, return_shape=True)(values, x, spec((), "float32"))
        except (*DATA_ERRORS, ArithmeticError, AssertionError) as error:
            # The survey has traced the model on a whole batch, so the number of rows is to blame.
            owner = name_of(self._calling[-1]) if self._calling else self._model
            op = f"{type(error).__name__} on {rows} rows"
            raise NotProven(Unproven(owner, op)) from error
        return _Trace(rows, *traced)

    def _layers_named(self) -> AbstractContextManager[None]:
        """Mark each equation with its layer, for messages. Gradients inherit the marks."""

        def around(layer: keras.Layer, call: Callable[[], Any], _: Any) -> Any:
            self._calling.append(layer)
            with jax.named_scope(_mark(layer)):
                result = call()
            self._calling.pop()
            return result

        return calls_watched(self._pure.layers, around)

    def _owner(self, equation: Any) -> str | None:
        names = (scope.name for scope in reversed(equation.source_info.name_stack.stack))
        return next((self._owners[name] for name in names if name in self._owners), None)


def _mark(layer: keras.Layer) -> str:
    return f"layer:{id(layer)}"
