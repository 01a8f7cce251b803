"""Handing a finished run to the other ranks, as plain data."""

from __future__ import annotations

import traceback
from dataclasses import replace
from typing import Any

import keras

from tfdist.errors import JobError
from tfdist.model.internals import all_optimizers, weights_of
from tfdist.training.checkpoints.values import is_plain
from tfdist.training.runs.pool import Outcome


def to_message(outcome: Outcome, model: keras.Model) -> dict[str, Any]:
    history = outcome.history
    if history is None:
        return {"error": "".join(traceback.format_exception(outcome.error)).rstrip()}
    places = {id(weight): place for place, weight in enumerate(model.weights)}
    state = {
        "built": model.get_build_config(),
        "optimized": [
            [places[id(weight)] for weight in weights_of(optimizer) if id(weight) in places]
            for optimizer in all_optimizers(model)
        ],
        "values": [variable.numpy() for variable in _variables(model)],
    }
    logs = {name: values for name, values in history.history.items() if is_plain(values)}
    recorded = {"history": logs, "epoch": history.epoch, "params": history.params}
    return {"history": recorded, "result": outcome.result, "state": state}


def from_message(packed: dict[str, Any], rank: int) -> Outcome:
    if "error" in packed:
        return Outcome(rank, error=JobError(f"On rank {rank}:\n{packed['error']}"))
    history = keras.callbacks.History()
    vars(history).update(packed["history"], plan=None)
    return Outcome(rank, history, packed["result"], state=packed["state"])


def load_state(outcome: Outcome, model: keras.Model) -> Outcome:
    """Give this rank's model the state that another rank has trained."""
    if outcome.history is None:
        return outcome
    state = outcome.state
    if not model.built:
        model.build_from_config(state["built"])
    weights = model.weights
    for optimizer, places in zip(all_optimizers(model), state["optimized"], strict=False):
        if places and not optimizer.built and max(places) < len(weights):
            optimizer.build([weights[place] for place in places])
    variables, values = _variables(model), state["values"]
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in values]:
        error = JobError(
            f"The model that rank {outcome.rank} has trained has other variables than this rank's. "
            "Build it before the call, and let no callback give it another optimizer."
        )
        return Outcome(outcome.rank, error=error)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    outcome.history.set_model(model)
    model.history = outcome.history
    return replace(outcome, state=None)


def _variables(model: keras.Model) -> list[keras.Variable]:
    of_metrics = set(map(id, model.metrics_variables))
    own = [variable for variable in model.variables if id(variable) not in of_metrics]
    return own + [variable for each in all_optimizers(model) for variable in each.variables]
