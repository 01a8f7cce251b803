"""Making a plan for each machine of a query."""

from __future__ import annotations

import gc
import math
import random
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from tfdist.data.batch import Batch
from tfdist.data.convert import is_text
from tfdist.errors import TfdistError, TfdistWarning
from tfdist.hardware.catalogue import HERE, Machine
from tfdist.hardware.description import Hardware, is_cpu
from tfdist.model.calls import build_optimizer, has_own_step, jit_obstacle
from tfdist.model.footprint import main_policy
from tfdist.model.forward import is_seed
from tfdist.model.internals import all_layers
from tfdist.model.lazy import lazy
from tfdist.planning.decide import decide, with_forecast
from tfdist.planning.duration import step_work
from tfdist.planning.facts import Facts, Request, StepTraits
from tfdist.planning.forecast import (
    RunSize,
    forecast_memory,
    memory_model_of,
    with_bill,
    with_estimate,
    with_notes,
    with_time,
)
from tfdist.planning.plan import Forecast, Plan, Plans
from tfdist.planning.reasons import Listing, Why
from tfdist.planning.splitting import SplitFacts
from tfdist.training import arguments
from tfdist.training.call import hardware_for
from tfdist.training.inspection import complete_facts, inspect_model, with_profile
from tfdist.training.planner.compiling import CompiledEstimate, Compiler
from tfdist.training.planner.dummy_batches import dummy_batches
from tfdist.training.planner.query import Query
from tfdist.training.planner.timing import Timing, probe_device, time_steps
from tfdist.training.planner.twin import shallow_copy

# Seconds of pure arithmetic. A longer step is timed on fewer rows, and a longer row not at all.
_SHORT_STEP, _LONGEST_STEP = 1.5, 5.0


@dataclass(frozen=True)
class _Subject:
    twin: keras.Model
    example: Batch
    facts: Facts
    # By the number of replicas.
    _splits: dict[int, SplitFacts] = field(default_factory=dict)

    def split_facts(self, replicas: int) -> SplitFacts | None:
        """Return the step's split analysis; None on JAX, or if made-up rows cannot be traced."""
        if keras.backend.backend() != "tensorflow" or self.facts.profile_obstacle:
            return None
        from tfdist.engines.tf.engine import split_facts

        if replicas not in self._splits:
            with _building_for(self.twin):
                found = split_facts(self.twin, "train", self.example, self.facts.rows, replicas)
            self._splits[replicas] = found
        return self._splits[replicas]


def plan_machines(
    model: keras.Model, query: Query, input_shape: Any = None, example: Batch | None = None
) -> Plans:
    """Return a plan for each machine. `example` holds real rows in NumPy, or one is made up."""
    compiled = isinstance(model, keras.Model) and model.compiled
    arguments.check_model(model, "fit" if compiled else "plan")  # its other errors concern `fit`
    examples: Iterable[Batch] = [example] if example else dummy_batches(model, input_shape)
    python_seed = random.getstate()
    try:
        return _plan_each(_study(model, examples, query.run), query)
    finally:
        random.setstate(python_seed)  # a later `fit` must shuffle as it would have
        if HERE in query.machines:
            gc.collect()  # the twin's compiled steps hold memory on the devices


def _plan_each(subject: _Subject, query: Query) -> Plans:
    compiler = Compiler(subject.twin, subject.example, query)
    return Plans(
        _plan_named(subject, query, compiler, machine)
        if machine
        else _plan_here(subject, query, compiler)
        for machine in query.machines.values()
    )


def _study(model: keras.Model, examples: Iterable[Batch], run: RunSize) -> _Subject:
    """Inspect the step on the first example that it can be traced on, or else on the very first."""
    first = None
    for example in examples:
        with _building_for(model):
            twin = shallow_copy(model)
            build_optimizer(twin)
        facts = inspect_model(twin, "train", example, example.rows, _evident_traits(twin))
        # The bound was for the example's rows, and a plan gives the exact figure anyway.
        facts = replace(facts, rows=run.batch_size, high_memory_estimate=math.inf)
        subject = _Subject(twin, example, with_profile(facts, twin, "train", example))
        if subject.facts.profile_obstacle is None:
            return subject
        first = first or subject
    assert first is not None
    return first


def _evident_traits(model: keras.Model) -> StepTraits:
    """Return the traits that the layers show. An engine sees ops, so may find more against XLA."""
    return StepTraits(
        eager=Why.RUNS_EAGERLY() if model.run_eagerly else None,
        xla_obstacle=jit_obstacle(model),
        convolutions=any("Conv" in type(layer).__name__ for layer in all_layers(model)),
        draws_random=any(map(is_seed, model.variables)),
    )


def _building_for(model: keras.Model) -> AbstractContextManager[Any]:
    """Return the context to build in: lazy, or the strategy scope that the model was made in.

    A model from a strategy's scope must have its optimizer made there too.
    """
    if keras.backend.backend() == "tensorflow":
        from tfdist.engines.tf.scopes import is_from_scope

        if is_from_scope(model):
            return model.distribute_strategy.scope()
    return lazy()


def _plan_named(subject: _Subject, query: Query, compiler: Compiler, machine: Machine) -> Plan:
    backend, facts = keras.backend.backend(), subject.facts
    hardware = machine.hardware(backend)
    # Keras turns XLA on as it compiles a model beside an accelerator.
    if machine.device.kind != "CPU" and not jit_obstacle(subject.twin):
        facts = replace(facts, footprint=replace(facts.footprint, jit_compile=True))
    answer = compiler.ask(hardware, *_decided(subject, facts, hardware, query.run), machine.device)
    facts, plan = answer.facts, answer.plan
    forecast = _memory(subject, query, hardware, answer, machine.name)
    if forecast.fits and facts.footprint.profile:
        forecast = with_estimate(forecast, facts, plan, query.run, machine.device)
    return _billed(plan, forecast, machine.device.watts, query)


def _plan_here(subject: _Subject, query: Query, compiler: Compiler) -> Plan:
    hardware, run = hardware_for("auto"), query.run
    gpu = hardware.reached == "GPU" and hardware.gpus
    device = query.catalogue.device_called(gpu[0].name) if gpu else None
    answer = compiler.ask(hardware, *_decided(subject, subject.facts, hardware, run), device)
    facts, plan = answer.facts, answer.plan
    forecast = _memory(subject, query, hardware, answer, HERE)
    if forecast.fits is not False:
        forecast, timing = _timed(subject, facts, plan, forecast, run)
        if timing:
            found = timing.facts
            facts = replace(
                facts,
                traits=found.traits,
                ran_out_at=found.ran_out_at or facts.ran_out_at,
                xla_refused=found.xla_refused,
            )
            facts, plan = _decided(subject, facts, hardware, run)
    return _billed(plan, forecast, device.watts if device else None, query)


def _decided(
    subject: _Subject, facts: Facts, hardware: Hardware, run: RunSize
) -> tuple[Facts, Plan]:
    request = Request(steps=run.steps if run.epochs == 1 else None)
    if hardware.backend == "tensorflow":  # the subject has its profile already
        facts = complete_facts(hardware, facts, request, lambda facts: facts, subject.split_facts)
    return facts, decide(hardware, facts, request)


def _memory(
    subject: _Subject, query: Query, hardware: Hardware, answer: CompiledEstimate, name: str
) -> Forecast:
    facts, plan, notes = answer.facts, answer.plan, list(answer.notes)
    if (obstacle := facts.profile_obstacle) and answer.peak is None:
        notes.append(f"It needs more memory than is shown: {Why.NOT_ESTIMATED(obstacle)}.")
    if hardware.backend == "jax" and any(map(is_text, subject.example.arrays())):
        notes.append("JAX cannot hold text, so the model must be given ids there.")
    if plan.unproven:
        notes.append(f"{Why.RUNS_WHOLE(plan.split_share, Listing(plan.unproven))}.")
    # Beside other machines, the table itself shows those that would fit.
    others = query.catalogue.machines.values() if len(query.machines) == 1 else ()
    forecast = forecast_memory(hardware, facts, plan, query.run, others, answer.peak)
    precision = main_policy(subject.twin).name
    return replace(forecast, machine=name, precision=precision, notes=(*notes, *forecast.notes))


def _billed(plan: Plan, forecast: Forecast, device_watts: float | None, query: Query) -> Plan:
    watts = None if device_watts is None else device_watts * plan.replicas
    return with_forecast(plan, with_bill(forecast, watts, query.prices.get(str(forecast.machine))))


def _timed(
    subject: _Subject, facts: Facts, plan: Plan, forecast: Forecast, run: RunSize
) -> tuple[Forecast, Timing | None]:
    """Add this machine's step time to the forecast. The timing is None unless steps were run."""
    rows = run.batch_size
    if plan.ranks > 1:
        note = "No step was timed, because all ranks would have to take part."
        return with_notes(forecast, note), None
    if has_own_step(subject.twin, "train"):
        note = "No step was timed, because tfdist does not know what it reads."
        return with_notes(forecast, note), None
    if facts.footprint.profile:
        device = probe_device(plan.devices[0], facts.footprint.compute_dtype)
        if is_cpu(plan.devices[0]):  # logical devices share the cores
            device = replace(device, tflops_float32=device.tflops_float32 / plan.replicas)
        work = step_work(memory_model_of(plan, facts), rows, plan.micro_batch_size)
        row_seconds = work.flops / (1e12 * device.tflops_float32) / rows
        if row_seconds * min(rows, plan.replicas) > _LONGEST_STEP:
            note = "A step is too long to time, so the estimate rests on a timed matrix product."
            return with_estimate(with_notes(forecast, note), facts, plan, run, device), None
        if row_seconds * rows > _SHORT_STEP:
            each = max(1, int(_SHORT_STEP / row_seconds / plan.replicas))
            rows = min(rows, each * plan.replicas)
    return _measured(subject, plan, forecast, run, rows)


def _measured(
    subject: _Subject, plan: Plan, forecast: Forecast, run: RunSize, rows: int
) -> tuple[Forecast, Timing | None]:
    whole = rows == run.batch_size
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            timed_run = run if whole else RunSize(rows, rows, run.steps)
            timing = time_steps(subject.twin, subject.example, plan, timed_run)
        except TfdistError as error:
            return with_notes(forecast, f"No step could be timed on made-up data. {error}"), None
    notes = [str(each.message) for each in caught if isinstance(each.message, TfdistWarning)]
    if not whole:
        notes.append(f"Steps were timed on {rows} of the {run.batch_size} rows, and scaled up.")
    forecast = replace(with_notes(forecast, *notes), measured=True)
    step = timing.step.times(run.batch_size / rows)
    return with_time(forecast, run, timing.start, step), timing
