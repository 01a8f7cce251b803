"""A TensorFlow model's own step as a pure function of its state, for batches of any shape."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.engines.mesh.mesh import Mesh
from tfdist.engines.tf.bridge.draws import stateless_draws
from tfdist.engines.tf.bridge.graph import Prepared, StepGraph
from tfdist.engines.tf.bridge.rewrites import rewrites_for, shard_rows
from tfdist.engines.tf.programs import (
    Signatures,
    Specs,
    batch_from,
    drop_none_logs,
    nesting_of,
    rows_of,
    trace,
)
from tfdist.engines.tf.replicas.batch_norm import statistics_by_micro_batch
from tfdist.engines.tf.replicas.kernels import HALVES
from tfdist.engines.tf.replicas.launching import Launch
from tfdist.engines.tf.replicas.lowering import Target
from tfdist.engines.tf.replicas.mirrored import MirroredReplicas
from tfdist.engines.tf.replicas.program import Arrangement, Program
from tfdist.engines.tf.replicas.tracing import Owners, Trace, arrays_by_row
from tfdist.engines.tf.replicas.windows import ReplicaPosition, ceiling
from tfdist.engines.tf.scopes import as_on_one_device
from tfdist.errors import InputError
from tfdist.model.calls import Mode, keras_step
from tfdist.model.internals import all_layers, without_cudnn_rnns
from tfdist.model.lazy import lazy
from tfdist.model.lazy_tf import tf_variable_of
from tfdist.model.state import state_of
from tfdist.model.watching import calls_watched


class LoweredStep:
    """A model's step as a `PureStep`. It outlives a call, so it must not keep the model alive.

    Args:
        draws: The state for `tf.random`, if the step uses that.
        rows_at_once: The rows of a micro-batch on all devices together, or None for all.
    """

    def __init__(
        self,
        model: keras.Model,
        mode: Mode,
        mesh: Mesh,
        draws: tf.Variable | None,
        rows_at_once: int | None,
    ) -> None:
        self._model: Callable[[], keras.Model] = weakref.ref(model)
        self._mode, self._mesh, self._draws = mode, mesh, draws
        self._rows_at_once, self._rewrites = rows_at_once, rewrites_for(mesh)
        self._signatures, self._open_rows = Signatures(), False
        self._graphs: dict[Any, StepGraph] = {}
        # The state, in the order of the values that it takes, and the part that it never assigns.
        self.variables: list[Any] = []
        self.constant: list[Any] = []

    def begin_call(self, like: Batch, first_specs: Specs, open_rows: bool) -> StepGraph:
        """Trace the step for a call's first batch."""
        self._open_rows = open_rows
        graph = self._graph(like, first_specs)
        if not self.variables:
            listed = [*state_of(self._model(), self._mode).values(), *graph.variables]
            self.variables = list({id(variable): variable for variable in listed}.values())
        self._note_writes()
        return graph

    def prepare(self, batch: Batch) -> Batch:
        """Run the step's host part. The result can be placed, and given to this step."""
        flat = tf.nest.flatten(batch, expand_composites=True)
        arrays, prepared = self._graph(batch, specs_of(batch)).prepare(
            [a for a in flat if a is not None]
        )
        return Batch(arrays, prepared)

    def __call__(self, values: list[Any], batch: Batch) -> tuple[list[Any], Any]:
        if isinstance(batch.y, Prepared):
            graph, arrays, sizes = batch.y.graph, batch.x, batch.y.sizes
        else:
            graph, sizes = self._graph(batch, specs_of(batch)), ()
            arrays = [array for array in tf.nest.flatten(batch) if array is not None]
        state = dict(zip(map(id, self.variables), values, strict=True))
        if not state.keys() >= set(map(id, graph.variables)):
            raise InputError(
                f"The {self._mode} step uses other variables for this batch's shape than for the "
                "first batch's. Make them attributes of a layer, by `add_weight`."
            )
        given = [state[id(variable)] for variable in graph.variables]
        written, result = graph.call(given, arrays, sizes, self._rewrites)
        state.update(zip(map(id, graph.written), written, strict=True))
        self._note_writes()
        return list(state.values()), result

    def _note_writes(self) -> None:
        written = {id(variable) for graph in self._graphs.values() for variable in graph.written}
        self.constant[:] = [variable for variable in self.variables if id(variable) not in written]

    def _graph(self, like: Batch, specs: Specs) -> StepGraph:
        """Return the graph for these specs, traced with the sizes that Keras would leave open.

        XLA is given all the sizes later, when the graph is lowered.
        """
        traced = self._signatures.find(specs, self._open_rows)
        cuts = self._rows_at_once and rows_of(specs) > self._rows_at_once
        key = nesting_of(like), traced, specs if cuts else None
        if key not in self._graphs:
            make = self._in_micro_batches if cuts else self._at_once
            function, used, owners = make(like, traced, specs)
            model = self._model()
            listed = [*state_of(model, "train").values()]
            by_handle = {id(each.handle): each for each in used}
            by_handle |= {
                id(getattr(tf_variable_of(v), "values", [tf_variable_of(v)])[0].handle): v
                for v in listed
            }
            self._graphs[key] = StepGraph(function, by_handle, owners.of)
        return self._graphs[key]

    def _at_once(self, like: Batch, traced: Specs, specs: Specs) -> tuple[Any, Any, Owners]:
        model = self._model()
        owners, build = Owners(model), batch_from(like, traced)

        def step(*arrays: Any) -> Any:
            return self._results(keras_step(self._model(), self._mode, build(arrays)))

        with self._tracing(), as_on_one_device(model), calls_watched(all_layers(model), owners):
            function = trace(step, [spec for spec in traced if spec is not None], xla=True)
        return function, function.graph.variables, owners

    def _in_micro_batches(
        self, like: Batch, traced: Specs, specs: Specs
    ) -> tuple[Any, Any, Owners]:
        """Trace a one-replica program that loops over micro-batches, each split over the mesh."""
        model, rows = self._model(), rows_of(specs)
        with self._tracing(), ExitStack() as changes:
            if self._mode == "train":
                changes.enter_context(statistics_by_micro_batch(model))
            whole = Trace(model, self._mode, like, traced, xla=True)
        # Not on a GPU, which would lose its tensor cores.
        widened = () if self._mesh.platform == "gpu" else HALVES
        target = Target(widened=widened, spread=shard_rows)
        proof = whole.proof(specs, rows, arrays_by_row(specs, static=True))
        program = Program(
            whole, proof, Arrangement(target=target, in_micro_batches=True), whole.arguments
        )
        at = ReplicaPosition(0, 1, rows, 0, ceiling(rows, self._rows_at_once))

        def step(*arrays: Any) -> Any:
            launch = Launch(
                program, whole, dict(zip(whole.arguments, arrays, strict=True)), (), at, None
            )
            return self._results(whole.results(MirroredReplicas(["CPU:0"], False).launch(launch)))

        function = trace(step, [spec for spec in specs if spec is not None], xla=True)
        return function, whole.variables.values(), whole.owners

    def _results(self, results: Any) -> Any:
        return results if self._mode == "predict" else drop_none_logs(results)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        # The values lie on the mesh, and XLA has no kernel for cuDNN's RNNs.
        draws = nullcontext() if self._draws is None else stateless_draws(self._draws)
        with lazy(), without_cudnn_rnns(self._model()), draws:
            yield


def specs_of(batch: Batch) -> Specs:
    """Describe a batch of NumPy's, TensorFlow's or JAX's arrays."""

    def spec(leaf: Any) -> Any:
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            return tf.type_spec_from_value(leaf)
        is_text = getattr(leaf.dtype, "kind", "f") in "OSU"
        return tf.TensorSpec(leaf.shape, tf.string if is_text else leaf.dtype)

    return tuple(None if leaf is None else spec(leaf) for leaf in tf.nest.flatten(batch))
