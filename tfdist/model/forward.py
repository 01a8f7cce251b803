"""A model's forward pass as a pure function of its state, so that any device can run it."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from tfdist.model import internals
from tfdist.model.calls import call_model


class Forward(NamedTuple):
    """The results and side effects of a forward pass. The lists follow the flattened outputs."""

    outputs: Any
    masks: list[Any]
    logits: list[Any]
    # By the position of the layer in `all_layers`, and of the term among that layer's.
    losses: dict[tuple[int, int], Any]
    # By the position of the variable in `PureModel.variables`.
    updates: dict[int, Any]

    def annotated_outputs(self) -> Any:
        """Return the outputs with their masks and logits attached, as the model returned them."""
        flat = map(internals.annotate, keras.tree.flatten(self.outputs), self.masks, self.logits)
        return keras.tree.pack_sequence_as(self.outputs, list(flat))


def is_seed(variable: keras.Variable) -> bool:
    return bool(variable.name == "seed_generator_state")


def new_spare_seed() -> keras.Variable:
    """Return a seed state that follows `keras.utils.set_random_seed` but does not advance it."""
    stream = random.Random()
    stream.setstate(random.getstate())
    return keras.random.SeedGenerator(stream.randrange(1, 2**30)).state


class PureModel:
    """A built model and the variables that its forward pass can read or write.

    `spare_seed` stands in for seed generators that the model does not track. Keras's global one
    belongs to a thread, so each replica would otherwise draw the same numbers at every step.
    """

    def __init__(self, model: keras.Model, spare_seed: keras.Variable) -> None:
        self.model = model
        self.layers = internals.all_layers(model)
        variables = [*model.variables, *model.metrics_variables, spare_seed]
        self.variables = list({id(variable): variable for variable in variables}.values())
        self.positions = {id(variable): index for index, variable in enumerate(self.variables)}

    def scope(self, values: Sequence[Any]) -> StateScope:
        return StateScope(self.variables, values)

    def forward(self, values: Sequence[Any], x: Any, training: bool) -> Forward:
        with self.scope(values) as scope:
            outputs = call_model(self.model, x, training)
        losses = {
            (owner, position): term
            for owner, layer in enumerate(self.layers if scope.losses else ())
            for position, term in enumerate(
                term for term in scope.losses if internals.added_loss(layer, term)
            )
        }
        flat = keras.tree.flatten(outputs)
        masks, logits = map(internals.mask_of, flat), map(internals.logits_of, flat)
        return Forward(outputs, list(masks), list(logits), losses, scope.updates)


class StateScope(keras.StatelessScope):
    """A stateless scope that records assignments. The last variable is the spare seed."""

    def __init__(self, variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
        # A variable that is passed as its own value is read only when used, so one at a time.
        mapping = [pair for pair in zip(variables, values, strict=True) if pair[0] is not pair[1]]
        super().__init__(mapping, collect_losses=True, initialize_variables=False)
        self._positions = {id(variable): position for position, variable in enumerate(variables)}
        self._spare_seed = variables[-1]
        self.updates: dict[int, Any] = {}

    def get_current_value(self, variable: keras.Variable) -> Any:
        return super().get_current_value(self._resolve(variable))

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        variable, value = self._resolve(update[0]), keras.ops.stop_gradient(update[1])
        if id(variable) in self._positions:
            self.updates[self._positions[id(variable)]] = value
        before = self.get_current_value(variable)
        if keras.backend.backend() == "jax":
            value = update[1]  # there Keras differentiates through an assignment
        elif variable.trainable and before is not None:
            # As with a real variable, the gradient is that of the value just assigned.
            value = value + (before - keras.ops.stop_gradient(before))
        super().add_update((variable, value))

    def _resolve(self, variable: keras.Variable) -> keras.Variable:
        untracked_seed = is_seed(variable) and id(variable) not in self._positions
        return self._spare_seed if untracked_seed else variable
