"""Runs a plain TensorFlow function split between replicas, and compares with running it whole."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from tfdist.engines.tf.replicas.lowering import Target
from tfdist.engines.tf.replicas.mirrored import MirroredReplicas
from tfdist.engines.tf.replicas.program import Arrangement, Program
from tfdist.engines.tf.replicas.windows import ReplicaPosition
from tfdist.model.rows.fusions import fuse
from tfdist.model.rows.graph import read_graph
from tfdist.model.rows.inference import merged
from tfdist.model.rows.layouts import Rows, TensorInfo
from tfdist.model.rows.proof import prove
from tfdist.model.rows.sizes import ANY_ROWS, Size

_LENGTHS = {"a": 4, "b": 3, "c": 5, "d": 2}


@dataclass(frozen=True)
class Split:
    rows: int
    replicas: int
    any_rows: bool = False
    micro_batches: int = 1


class Traced:
    """A function of float32 arrays, and its gradient, traced with the rows on the axis `letter`.

    `shapes` has a word for each array and a character for each axis, as in "ab b3". A digit is a
    size, and a capital is a length that is unknown until the function runs.
    """

    def __init__(self, function, shapes, letter, gradient=True):
        self._shapes, self._letter = shapes.split(), letter

        def with_gradient(*arrays):
            with tf.GradientTape() as tape:
                tape.watch(arrays)
                results = tf.nest.flatten(function(*arrays))
                floats = [tf.cast(each, tf.float32) for each in results if each.dtype.is_floating]
                waves = [tf.sin(each) for each in floats]
            found = tape.gradient(waves, arrays) if gradient and waves else ()
            return results + [tf.convert_to_tensor(each) for each in found if each is not None]

        specs = [
            tf.TensorSpec([None if axis.isupper() else self._size(axis, None) for axis in shape])
            for shape in self._shapes
        ]
        self._whole = tf.function(with_gradient, autograph=False).get_concrete_function(*specs)
        self.graph = read_graph(self._whole.graph)
        fuse(self.graph)

    def prove(self, split):
        count = ANY_ROWS if split.any_rows else Size(split.rows, (), batched=True)
        facts = [TensorInfo(merged(tensor, None)) for tensor in self.graph.inputs]
        for index, shape in enumerate(self._shapes):
            if (axis := shape.find(self._letter)) >= 0:
                sizes = list(facts[index].shape)
                sizes[axis] = count
                facts[index] = TensorInfo(tuple(sizes), layout=Rows(axis, count), varies=True)
        return prove(self.graph, facts)

    def assert_same(self, split):
        """Return the proof that was run."""
        proof, arrays = self.prove(split), self.arrays(split.rows)
        pairs = zip(self.run(proof, split, arrays), self._whole(*arrays), strict=True)
        for index, (found, expected) in enumerate(pairs):
            found, expected = found.numpy(), expected.numpy()
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind in "fc":
                assert np.isfinite(expected).all(), "The case is no test where it is not finite."
                rounding = 1e-5 * max(1.0, np.abs(expected).max(initial=0))
                np.testing.assert_allclose(found, expected, 0, rounding, err_msg=f"Result {index}")
            else:
                np.testing.assert_array_equal(found, expected, err_msg=f"Result {index}")
        return proof

    def arrays(self, rows):
        random = np.random.default_rng(0)
        shapes = [[self._size(axis, rows) for axis in shape] for shape in self._shapes]
        return [tf.constant(random.uniform(-1, 1, shape), tf.float32) for shape in shapes]

    def run(self, proof, split, arrays):
        arrangement = Arrangement(
            target=Target(replicas=split.replicas), in_micro_batches=split.micro_batches > 1
        )
        program = Program(SimpleNamespace(variables={}), proof, arrangement, whole_inputs=())
        devices = [f"/CPU:{replica}" for replica in range(split.replicas)]

        tensors = [*arrays, *self._whole.graph.external_captures]
        inputs = dict(zip(self.graph.inputs, tensors, strict=True))

        def fed(tensor, rows, replica):
            given = inputs[tensor]
            if tensor.dtype == tf.resource:
                return given
            shape = [size.constant for size in proof.facts[tensor].shape]
            if rows:
                width = -(-split.rows // split.replicas)
                start = min(replica * width, split.rows - width)
                given = np.take(given, range(start, start + width), rows.axis)
                shape[rows.axis] = None if split.any_rows else width
            return tf.compat.v1.placeholder_with_default(given, shape)

        def step(rows):
            rows, turns = (rows if split.any_rows else split.rows), split.micro_batches
            if split.any_rows and turns > 1:
                turns = tf.minimum(turns, rows)
            replicas = []
            for replica, device in enumerate(devices):
                at = ReplicaPosition(replica, split.replicas, rows, 0, turns)
                known = {value: fed(*source, replica) for value, source in program.sources.items()}
                replicas.append((at, device, known))
            return program.build(replicas, MirroredReplicas(devices, copies_variables=False))

        function = tf.function(step, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([], tf.int32))(tf.constant(split.rows))

    def _size(self, axis, rows):
        if axis == self._letter:
            return rows
        return int(axis) if axis.isdigit() else _LENGTHS[axis.lower()]


def cut_types(proof):
    """Return the types of the ops that run on a part of their tensors, in loops too."""
    types = set()
    for op, choice in proof.choices.items():
        if choice.is_split:
            types.add(op.type)
        types.update(*map(cut_types, choice.bodies))
    return types


def unproven_types(proof):
    return {cause.type for cause in proof.unproven.values()}
