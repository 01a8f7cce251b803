"""Forecasting a plan's memory, time, energy and cost."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tfdist.hardware.catalogue import Device, Machine
from tfdist.hardware.description import Hardware
from tfdist.planning.decide import first_topology, footprint_for
from tfdist.planning.duration import start_seconds, step_seconds, step_work
from tfdist.planning.facts import Facts, Request
from tfdist.planning.memory import MemoryModel
from tfdist.planning.plan import POOLED, Forecast, Plan, Range
from tfdist.planning.remedies import what_would_fit
from tfdist.planning.sizing import largest_batch

# Assumed: a device that trains draws between this share of its rated power and all of it.
_LEAST_POWER_SHARE = 0.5
_WORTH_A_HINT = 1.5


@dataclass(frozen=True)
class RunSize:
    batch_size: int
    rows: int
    epochs: int

    @property
    def steps(self) -> int:
        return self.epochs * -(-self.rows // self.batch_size)


def memory_model_of(plan: Plan, facts: Facts) -> MemoryModel:
    """Return the model's layout under a plan that was made for `strategy="auto"`."""
    return MemoryModel(footprint_for(facts, Request()), plan.topology)


def forecast_memory(
    hardware: Hardware,
    facts: Facts,
    plan: Plan,
    run: RunSize,
    others: Iterable[Machine],
    compiled_peak: int | None = None,
) -> Forecast:
    """Forecast the plan's memory. If it does not fit, a note may suggest one of `others`."""
    room, memory_model = hardware.device_memory, memory_model_of(plan, facts)
    memory, notes = memory_model.memory(run.batch_size, plan.micro_batch_size), []
    estimate = memory.total
    if compiled_peak is not None:
        rest = compiled_peak - memory.weights - memory.optimizer
        memory = memory._replace(gradients=0, activations=rest)
    fits = None if room is None else memory.total <= room
    if fits is False and estimate <= (room or 0):  # remedies would use the refuted estimate
        notes.append("It does not fit. Lower the batch size, or take more devices.")
    elif fits is False:
        topology = first_topology(hardware, facts, Request())
        remedies = what_would_fit(
            memory_model.footprint, topology, hardware, facts.rows, POOLED, others
        )
        notes.append(f"It does not fit. {remedies}")
    return Forecast(
        batch_size=run.batch_size,
        steps=run.steps,
        memory=memory,
        compiled=compiled_peak is not None,
        device_memory=room,
        fits=fits,
        largest_batch=largest_batch(memory_model, room)
        if room and facts.footprint.profile
        else None,
        notes=tuple(notes),
    )


def with_estimate(
    forecast: Forecast, facts: Facts, plan: Plan, run: RunSize, device: Device
) -> Forecast:
    """Return the forecast with times estimated from the device's peak specifications."""
    memory_model, dtype = memory_model_of(plan, facts), facts.footprint.compute_dtype
    work = step_work(memory_model, run.batch_size, plan.micro_batch_size)
    step, notes = step_seconds(work, device, dtype), []
    if plan.replicas > 1 and device.link_gb_per_s is None:
        notes.append("The devices are taken to exchange data at the speed of their memory.")
    for quicker in _quicker_dtypes(device, dtype):
        gain = step.high / step_seconds(work, device, quicker).high
        if gain >= _WORTH_A_HINT:
            notes.append(f'The policy "mixed_{quicker}" would be about {gain:.1f} times as fast.')
            break
    return with_time(with_notes(forecast, *notes), run, start_seconds(memory_model), step)


def with_time(forecast: Forecast, run: RunSize, start: Range, step: Range) -> Forecast:
    seconds = Range(start.low + run.steps * step.low, start.high + run.steps * step.high)
    return replace(forecast, step_seconds=step, seconds=seconds)


def with_bill(forecast: Forecast, watts: float | None, price_per_hour: float | None) -> Forecast:
    """Return the forecast with energy and cost. `watts` is the total of all working devices."""
    if forecast.seconds is None:
        return forecast
    hours = forecast.seconds.times(1 / 3600)
    if watts is not None:
        kwh = hours.times(watts / 1000)
        forecast = replace(forecast, kwh=Range(_LEAST_POWER_SHARE * kwh.low, kwh.high))
    if price_per_hour is None:
        return forecast
    return replace(forecast, cost=hours.times(price_per_hour))


def with_notes(forecast: Forecast, *notes: str) -> Forecast:
    return replace(forecast, notes=(*forecast.notes, *notes))


def _quicker_dtypes(device: Device, dtype: str) -> Iterator[str]:
    # bfloat16 first, since it needs no loss scaling.
    return (each for each in ("bfloat16", "float16") if device.tflops(each) > device.tflops(dtype))
