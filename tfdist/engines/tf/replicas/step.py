"""The TensorFlow step that runs on replicas or in micro-batches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.data.batch import Batch, Block, LocalShard
from tfdist.engines.tf.executables import Executable
from tfdist.engines.tf.programs import ProgramKey, Specs, batch_specs, drop_none_logs, rows_of
from tfdist.engines.tf.replicas.batch_norm import statistics_by_micro_batch
from tfdist.engines.tf.replicas.kernels import HALVES
from tfdist.engines.tf.replicas.launching import Launch, Replicas
from tfdist.engines.tf.replicas.lowering import Target
from tfdist.engines.tf.replicas.program import Arrangement, Program
from tfdist.engines.tf.replicas.ranks import exchanges_begun
from tfdist.engines.tf.replicas.tracing import Trace, arrays_by_row, traced_step
from tfdist.engines.tf.replicas.windows import ReplicaPosition, ceiling, length
from tfdist.engines.tf.retrying import counting_updates
from tfdist.engines.tf.steps import CompiledStep
from tfdist.hardware.description import is_cpu
from tfdist.model.batch_norm import batch_norm_layers
from tfdist.model.calls import Mode
from tfdist.model.internals import all_layers
from tfdist.planning.plan import Plan

# On a CPU, packing this many values into a buffer costs more than an exchange of their own.
_DEAR_TO_COPY_VALUES = 1 << 18


class ReplicaStep(CompiledStep):
    def __init__(
        self,
        model: keras.Model,
        mode: Mode,
        plan: Plan,
        xla_loops: bool,
        replicas: Replicas,
        float16_gradients: bool = False,
    ) -> None:
        super().__init__(model, mode, plan, xla_loops, replicas.copies)
        self._replicas, self._float16_gradients = replicas, float16_gradients
        self._on_tpu = plan.strategy == "tpu"

    def exchanges(self) -> int:
        return int(exchanges_begun().numpy()) if self.plan.ranks > 1 else 0

    def exchange_seconds(self, values: int) -> float | None:
        return None if self.plan.strategy == "pipeline" else self._replicas.exchange_seconds(values)

    def run(self, block: Block, start: int, stop: int, halt_on_nan: bool) -> tuple[int, Any]:
        reached, result = super().run(block, start, stop, halt_on_nan)
        # A new program runs a single step, and it may be new on this rank alone.
        is_early = self.plan.ranks > 1 and reached < stop
        if is_early and not (halt_on_nan and not np.isfinite(result.get("loss", 0)).all()):
            return super().run(block, reached, stop, halt_on_nan)
        return reached, result

    def _executable(self, traced: Any) -> Any:
        """Share the program between models, unless collectives or a TPU give it an identity."""
        return traced if self.plan.ranks > 1 or self._on_tpu else Executable(traced)

    def _variant(self, block: Block) -> ProgramKey:
        """Return a block's variant. Usual shapes get their own, and others share a dynamic one."""
        own = len(Batch(block.table.x).arrays()) if isinstance(block.table.x, LocalShard) else 0
        specs = _scaled(batch_specs(block), own, lambda rows: rows * self._replicas.count)
        traced = self._signatures.find(specs, self._open_rows)
        static = self._on_tpu or self._is_usual(specs) or traced == specs
        xla = not self._on_tpu and self._wants_xla(specs, looped=block.order is not None)
        shown = specs if static else traced
        return replace(
            ProgramKey.of(block, _scaled(shown, own, lambda rows: rows // self._replicas.count)),
            xla="stages" if xla else None,
            split=(traced, shown, arrays_by_row(specs, static), own),
        )

    def _step(self, like: Batch, variant: ProgramKey) -> Callable[[Batch], Any]:
        traced, specs, by_row, own = variant.split
        count, rows, size = self._replicas.count, rows_of(specs), self.plan.micro_batch_size
        like = like._replace(x=like.x.own) if own else like
        trace = self._trace(like, traced, bool(variant.xla) or self._on_tpu)
        cuts = any(by_row) and (count > 1 or size is not None)
        proof = trace.proof(specs, rows, [marked and cuts for marked in by_row])
        turns = size and cuts and (rows is None or ceiling(rows, count) > size)
        held_in_part = trace.arguments[:own]
        whole = [tensor for tensor in trace.arguments if tensor not in held_in_part]
        program = Program(trace, proof, self._arrangement(variant, bool(turns)), whole)
        if self._replicas.copies:
            self._replicas.copies.add(program.variables, program.written)
        replicas, predicts = self._replicas, self._mode == "predict"
        before_updates = counting_updates(self._model()) if self._mode == "train" else None

        def step(batch: Batch) -> Any:
            arrays = [array for array in tf.nest.flatten(batch) if array is not None]
            first = next(array for array in arrays if array.shape.rank)
            total = length(first, 0) * (count if own else 1) if rows is None else rows
            micro_batches = ceiling(ceiling(total, count), size) if turns else 1
            at = ReplicaPosition(0, count, total, 0, micro_batches)
            flat = tf.nest.flatten(arrays, expand_composites=True)
            arguments = dict(zip(trace.arguments, flat, strict=True))
            launch = Launch(program, trace, arguments, held_in_part, at, before_updates)
            results = trace.results(replicas.launch(launch))
            return results if predicts else drop_none_logs(results)

        return step

    def _trace(self, like: Batch, specs: Specs, xla: bool) -> Trace:
        model, mode = self._model(), self._mode
        normalizes = mode == "train" and batch_norm_layers(all_layers(model))
        if not (normalizes and self.plan.micro_batch_size):
            return traced_step(model, mode, like, specs, xla)
        with statistics_by_micro_batch(model):
            return Trace(model, mode, like, specs, xla)

    def _arrangement(self, variant: ProgramKey, in_micro_batches: bool) -> Arrangement:
        plan, on_cpu = self.plan, is_cpu(self.plan.devices[0])
        target = Target(
            replicas=self._replicas.count,
            apart=self._replicas.apart,
            xla=bool(variant.xla),
            draws_in_xla=bool(self._model().jit_compile),
            # Not on a GPU, which would lose its tensor cores.
            widened=HALVES if self._on_tpu else (tf.float16,) * on_cpu,
        )
        return Arrangement(
            target=target,
            in_micro_batches=in_micro_batches,
            xla_loops=self._xla_loops,
            pipeline=plan.devices if plan.strategy == "pipeline" else (),
            alone=_DEAR_TO_COPY_VALUES if on_cpu else None,
            float16_gradients=self._float16_gradients,
        )


def _scaled(specs: Specs, count: int, rows: Callable[[int], int]) -> Specs:
    """Change the row counts of the first `count` arrays, which are a rank's share of x."""
    scaled, left = [], count
    for spec in specs:
        if spec is not None and left:
            size, left = spec.shape[0], left - 1
            spec = tf.TensorSpec([size and rows(size), *spec.shape[1:]], spec.dtype)
        scaled.append(spec)
    return tuple(scaled)
