"""Which device holds each of a model's variables, and putting them there."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.engines.interrupts import uninterrupted
from tfdist.engines.profiling import profile_step
from tfdist.engines.tf.scopes import is_from_scope
from tfdist.errors import InputError
from tfdist.hardware.tf_devices import short_name
from tfdist.model import internals
from tfdist.model.calls import Mode
from tfdist.model.footprint import footprint_of
from tfdist.model.lazy import is_sharded, make_lazy
from tfdist.model.lazy_tf import allocate, empty, tf_variable_of
from tfdist.model.state import state_of
from tfdist.model.unallocated import is_lazy
from tfdist.planning.dataflow import Profile
from tfdist.planning.layouts import stages
from tfdist.planning.plan import Plan

_moves = 0


def placement_version() -> int:
    """Return a counter that grows whenever variables move, which outdates compiled steps."""
    return _moves


def split_by(model: keras.Model) -> str | None:
    """Return the strategy that has left the model split, or None."""
    if any(map(is_sharded, model.weights)):
        return "sharded"
    return "pipeline" if any(map(_split_of, model.weights)) else None


def held_state(model: keras.Model, mode: Mode) -> list[tf.Variable]:
    """Return the TensorFlow variables that a trace of the step would capture now."""
    return [tf_variable_of(variable) for variable in state_of(model, mode).values()]


def device_of(variable: keras.Variable) -> str:
    return short_name(tf_variable_of(variable).device)


def place_variables(model: keras.Model, mode: Mode, plan: Plan, example: Batch) -> None:
    """Give the step's variables memory where the plan wants them."""
    if plan.strategy != "pipeline":
        unsplit(list(state_of(model, mode).values()))
        return
    refuse_to_split_scoped(model, plan)
    split = plan.devices
    if mode != "train" and all(_split_of(weight) == split for weight in model.weights):
        return  # as training has laid it out
    profile = profile_step(model, mode, example)
    uses = profile.uses if isinstance(profile, Profile) else ()
    numbers = stages(footprint_of(model, mode, example).weights, uses, plan.replicas)
    devices = {id(w): plan.devices[n] for w, n in zip(model.weights, numbers, strict=True)}
    for optimizer in internals.all_optimizers(model) if mode == "train" else ():
        for weight, slot in internals.slots_of(optimizer):
            devices[id(slot)] = devices.get(id(weight), plan.devices[0])
    state = list(state_of(model, mode).values())
    _move([variable for variable in state if id(variable) in devices], devices, split)
    unsplit([variable for variable in state if id(variable) not in devices])


def refuse_to_split_scoped(model: keras.Model, plan: Plan) -> None:
    if is_from_scope(model):
        raise InputError(
            f'strategy="{plan.strategy}" cannot split a model that was built in the scope of a '
            "strategy. Build and compile it in no scope; tfdist needs none."
        )


def offload_to_host(variables: Sequence[keras.Variable]) -> None:
    """Free the variables' memory in TensorFlow, and keep their values on the host."""
    allocated = [variable for variable in variables if not is_lazy(variable)]
    try:
        for variable in allocated:
            with uninterrupted():
                make_lazy(variable, variable.numpy())
    finally:
        if allocated:
            forget_traces(allocated)


def unsplit(variables: Sequence[keras.Variable]) -> None:
    """Put lazy and pipeline-placed variables on the default device. Others stay where they are."""
    _move([each for each in variables if is_lazy(each) or _split_of(each)], {}, None)


def forget_traces(variables: Sequence[keras.Variable]) -> None:
    """Drop Keras's compiled steps that still hold the memory that these variables have left."""
    global _moves
    _moves += 1
    moved = set(map(id, variables))
    for model in (each for each in gc.get_objects() if issubclass(type(each), keras.Model)):
        for name in ("train_function", "test_function", "predict_function"):
            if getattr(model, name, None) and moved & set(map(id, _all_variables(model))):
                setattr(model, name, None)


def _move(
    variables: Sequence[keras.Variable], devices: Mapping[int, str], split: tuple[str, ...] | None
) -> None:
    if not variables:
        return
    default, moved = short_name(tf.zeros([], tf.float32).device), []
    try:
        for variable in variables:
            device = devices.get(id(variable), default)
            with uninterrupted():
                if is_lazy(variable):
                    allocate(variable, device)
                elif device_of(variable) != device:
                    old = tf_variable_of(variable)
                    allocate(variable, device)
                    moved.append(variable)
                    empty(old)
                tf_variable_of(variable).tfdist_split = split
    finally:
        if moved:
            forget_traces(moved)


def _split_of(variable: keras.Variable) -> tuple[str, ...] | None:
    """Return the devices of the pipeline that placed this variable, or None."""
    return getattr(tf_variable_of(variable), "tfdist_split", None)


def _all_variables(model: keras.Model) -> list[keras.Variable]:
    return list(state_of(model, "train").values())
