"""The choices for machines that need not be here."""

import pytest

from tfdist import TfdistError
from tfdist.hardware.description import Hardware
from tfdist.planning.strategy import choose_strategy
from tfdist.planning.tuning import StepTraits, tune_plan

LAPTOP = Hardware("tensorflow")
ONE_GPU = Hardware("tensorflow", ("GPU:0",))
TWO_GPUS = Hardware("tensorflow", ("GPU:0", "GPU:1"))
REHEARSAL = Hardware("tensorflow", ("CPU:0", "CPU:1"))


@pytest.mark.parametrize(
    ("hardware", "requested", "strategy", "devices"),
    [
        (LAPTOP, "auto", "single", ("CPU:0",)),
        (ONE_GPU, "auto", "single", ("GPU:0",)),
        (ONE_GPU, "mirrored", "mirrored", ("GPU:0",)),
        (TWO_GPUS, "auto", "mirrored", ("GPU:0", "GPU:1")),
        (TWO_GPUS, "single", "single", ("GPU:0",)),
        (Hardware("tensorflow", processes=4), "single", "single", ("CPU:0",)),
    ],
)
def test_the_strategy_follows_the_hardware(hardware, requested, strategy, devices):
    plan = choose_strategy(hardware, requested)
    assert (plan.strategy, plan.devices, plan.replicas) == (strategy, devices, len(devices))


@pytest.mark.parametrize(
    ("hardware", "requested", "message"),
    [
        (LAPTOP, "mirrored", "needs a GPU"),
        (Hardware("tensorflow", processes=4), "auto", "a model of its own"),
    ],
)
def test_a_strategy_that_cannot_run_is_an_error(hardware, requested, message):
    with pytest.raises(TfdistError, match=message):
        choose_strategy(hardware, requested)


@pytest.mark.parametrize(
    ("hardware", "traits", "xla"),
    [
        (LAPTOP, {}, True),
        (LAPTOP, {"convolutions": True}, False),
        (LAPTOP, {"convolutions": True, "jit_compile": True}, True),
        (LAPTOP, {"half_precision": True}, False),
        (LAPTOP, {"checks_data": True}, False),
        (LAPTOP, {"trains": False}, False),
        (Hardware("tensorflow", xla_linked=False), {"jit_compile": True}, False),
        (REHEARSAL, {}, False),
        (REHEARSAL, {"split_obstacle": "it cannot be split"}, True),
        (ONE_GPU, {"jit_compile": True, "convolutions": True, "batch_statistics": True}, True),
        (ONE_GPU, {"jit_compile": False}, False),
        (ONE_GPU, {"jit_compile": True, "xla_obstacle": "it handles text"}, False),
        (TWO_GPUS, {"jit_compile": True}, True),
        (TWO_GPUS, {"jit_compile": True, "batch_statistics": True}, False),
    ],
)
def test_xla_is_used_where_it_is_linked_and_wins(hardware, traits, xla):
    assert tune_plan(choose_strategy(hardware, "auto"), StepTraits(**traits), hardware).xla == xla
