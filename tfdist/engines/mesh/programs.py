"""Compiling a pure step for a mesh: alone, or as the body of a loop over a block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tfdist.data.batch import Batch, Block
from tfdist.engines.mesh.executables import compile_once
from tfdist.engines.mesh.mesh import Mesh, Slot
from tfdist.engines.mesh.xla_options import cpu_options, gpu_options

# From the state's values and a batch to the next values, and the logs or predictions.
PureStep = Callable[[list[Any], Batch], tuple[list[Any], Any]]


class Programs:
    """The compiled programs of one step, one for each layout of a block.

    They outlive a call, so `pure_step` must not keep the model alive.

    `trains_through_extreme` tells from a jaxpr whether a gradient may pass through a max or min.
    """

    def __init__(
        self,
        pure_step: PureStep,
        mesh: Mesh,
        slots: list[Slot],
        trains_through_extreme: Callable[[Any], bool],
    ) -> None:
        # Jitted by itself, so that one trace serves the loop, its first logs and a lone batch.
        @jax.jit
        def step(held: list[Any], batch: Batch) -> Any:
            values, result = pure_step(list(map(Slot.for_step, slots, held)), mesh.split(batch))
            return list(map(Slot.pad, slots, values)), result

        def lone(values: list[Any], batch: Batch, *_: Any) -> Any:
            return (*step(values, batch), None)

        def loop(values: list[Any], table: Batch, order: Any, bounds: Any) -> Any:
            return _loop(step, values, table, order, bounds)

        results = mesh.everywhere if mesh.across_ranks else None  # each rank reads all of them
        state = [slot.sharding for slot in slots]
        options: Any = {"donate_argnums": 0, "out_shardings": (state, results, results)}
        self._lone, self._loop = (
            jax.jit(each, keep_unused=True, **options) for each in (lone, loop)
        )
        # Whether other models may be given its executables.
        self.shares = True
        self.mesh, self._trains_through_extreme = mesh, trains_through_extreme
        self._compiled: dict[Any, Any] = {}
        self._sharded = not all(sharding.is_fully_replicated for sharding in state)

    def __len__(self) -> int:
        return len(self._compiled)

    def find(self, values: list[Any], block: Block, bounds: Any) -> Any:
        """Return the executable for this block's layout, compiling it on first use.

        It maps (values, table, order, bounds) to (values, result, position reached).
        """
        arrays, nesting = jax.tree.flatten((block.table, block.order))
        layout = (nesting, *((array.shape, array.dtype, array.sharding) for array in arrays))
        if layout not in self._compiled:
            with self.mesh.dtypes():
                traced = self.trace(values, block, bounds)
                options = gpu_options(self.mesh)
                if self.mesh.platform == "cpu":
                    options = cpu_options(self._trains_through_extreme(traced.jaxpr), self._sharded)
                self._compiled[layout] = compile_once(
                    traced.lower(), self.mesh.devices, options, self.shares
                )
        return self._compiled[layout]

    def trace(self, values: list[Any], block: Block, bounds: Any) -> Any:
        """Trace the program that `find` compiles. Shapes may stand for the arrays."""
        function = self._lone if block.order is None else self._loop
        return function.trace(values, block.table, block.order, bounds)


def _loop(step: Any, values: list[Any], table: Batch, order: Any, bounds: Any) -> Any:
    """Run `step` over a block's batches, within `bounds`.

    Unlike in a `scan`, the ends are arguments: chunks of any length share it, and NaN stops it.
    """
    start, stop, halt_on_nan = bounds

    def batch_at(position: Any) -> Batch:
        rows = order[position]
        return jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds"), table)

    def unfinished(carry: Any) -> Any:
        _, logs, position = carry
        finite = jnp.isfinite((logs or {}).get("loss", 0.0)).all()
        return (position < stop) & (finite | (halt_on_nan == 0))

    def advance(carry: Any) -> Any:
        values, _, position = carry
        return (*step(values, batch_at(position)), position + 1)

    _, log_specs = step.eval_shape(values, batch_at(start))
    logs = jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), log_specs)
    return jax.lax.while_loop(unfinished, advance, (values, logs, start))
