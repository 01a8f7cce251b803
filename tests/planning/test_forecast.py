"""Time, energy and cost, and what must hold of memory for any model."""

import random
from dataclasses import replace

import pytest

from tests.planning.test_sizing import MB, MODEL, gpus, sized
from tfdist.hardware.catalogue import Device
from tfdist.planning.dataflow import QuadraticInRows, WeightSegment
from tfdist.planning.decide import decide, with_forecast
from tfdist.planning.facts import Facts, Request
from tfdist.planning.forecast import RunSize, forecast_memory, with_bill, with_estimate
from tfdist.planning.layouts import Array
from tfdist.planning.memory import MemoryModel
from tfdist.planning.plan import Forecast, Plans, Range
from tfdist.planning.sizing import largest_batch
from tfdist.planning.strategy import choose_strategy

RUN = RunSize(batch_size=256, rows=1000, epochs=3)
CARD = Device(kind="GPU", memory=0, tflops_float32=1, memory_gb_per_s=1e4, link_gb_per_s=1e4)


def forecast(count=1, megabytes=1000, device=CARD, model=MODEL, name="card"):
    hardware, facts = gpus(count, megabytes), Facts(rows=RUN.batch_size, footprint=model)
    plan = decide(hardware, facts, Request(strategy="mirrored" if count > 1 else "auto"))
    found = forecast_memory(hardware, facts, plan, RUN, ())
    found = with_estimate(found, facts, plan, RUN, device) if found.fits else found
    return with_forecast(plan, replace(found, machine=name, precision="float32"))


def test_no_step_is_quicker_than_its_arithmetic_at_the_peak_rate():
    at_peak, plan = 256 * 120e6 / 1e12, forecast()
    assert at_peak < plan.step_seconds.low < 2 * at_peak < plan.step_seconds.high < 6 * at_peak
    assert plan.steps == 12 and plan.seconds.low > 12 * plan.step_seconds.low and not plan.measured


def test_devices_divide_the_work_unless_their_link_is_slow():
    one, four = forecast().step_seconds, forecast(4).step_seconds
    assert four.low == pytest.approx(one.low / 4)
    # A ring sends three quarters of the 80 MB of gradients, twice.
    assert forecast(4, device=replace(CARD, link_gb_per_s=1)).step_seconds.low > 0.12 > one.low


def test_micro_batches_cost_a_second_forward_pass():
    whole, micro_batches = forecast(), forecast(megabytes=500)
    assert micro_batches.micro_batch_size
    assert micro_batches.step_seconds.low == pytest.approx(whole.step_seconds.low * 4 / 3)


def test_half_precision_is_quicker_and_advised_only_where_the_device_has_it():
    card, half = replace(CARD, tflops_float16=8), replace(MODEL, compute_dtype="float16")
    assert "mixed_float16" in forecast(device=card).notes[0] and not forecast().notes
    assert forecast(device=card, model=half).step_seconds < forecast(model=half).step_seconds


def test_cost_and_energy_follow_the_hours():
    billed = with_bill(Forecast(seconds=Range(1800, 7200)), 500, 3)
    plan = replace(forecast(2), seconds=billed.seconds, cost=billed.cost, kwh=billed.kwh)
    assert plan.cost == pytest.approx((1.5, 6)) and plan.kwh == pytest.approx((0.125, 1))
    assert "0.5 to 2 h" in str(plan) and "0.12 to 1 kWh" in str(plan)


def test_the_table_wraps_and_gives_a_note_to_the_machines_that_it_is_for():
    plans = [forecast(name=f"machine-{index}") for index in range(9)]
    text = str(Plans([*plans, forecast(megabytes=300, name="small")]))
    assert max(map(len, text.splitlines())) <= 100
    assert all(text.count(plan.machine) == 1 for plan in plans)
    assert "small: It does not fit." in text and "Cost" not in text


def random_model(chance):
    shapes = [
        (chance.randint(1, 300), chance.randint(1, 300)) for _ in range(chance.randint(1, 20))
    ]
    weights = [Array((a, b), 4 * a * b, chance.random() < 0.8) for a, b in shapes]
    slots = [Array(w.shape, w.bytes, follows=i) for i, w in enumerate(weights) if w.trains]
    uses = [WeightSegment(i, chance.random(), chance.random(), 100) for i in range(len(weights))]
    activations = QuadraticInRows(per_row=chance.randint(1, 50_000))
    profile = replace(MODEL.profile, activations=activations, output_bytes=40, uses=tuple(uses))
    return replace(MODEL, weights=tuple(weights), optimizer=tuple(slots * 2), profile=profile)


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_fits_exactly_when_some_way_of_running_does(seed):
    chance = random.Random(seed)
    model, count, rows = random_model(chance), chance.randint(2, 6), chance.randint(1, 80)
    backend = chance.choice(["jax", "tensorflow"])
    hardware = replace(gpus(count, 1, backend), device_memory=int(chance.uniform(0.2, 8) * MB))
    room, strategies = hardware.device_memory, ["mirrored", "sharded", "pipeline"]
    plans = (choose_strategy(hardware, each) for each in strategies[: 2 + (backend != "jax")])
    layouts = [MemoryModel(model, plan) for plan in plans]
    least = [min(each.memory(rows, n).total for n in range(1, rows + 1)) for each in layouts]

    found = sized(hardware, rows, model)
    assert found.fits == (min(least) <= room) == (found.memory.total <= room)
    if found.fits:
        assert found.topology.strategy == strategies[[each <= room for each in least].index(True)]
    largest = largest_batch(layouts[0], room)
    assert layouts[0].memory(largest + 1).total > room
    assert not largest or layouts[0].memory(largest).total <= room
