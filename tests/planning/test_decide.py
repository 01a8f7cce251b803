"""The choices for steps and machines that need not be here."""

import json
from dataclasses import replace

import pytest

from tests.planning.test_sizing import MB, MODEL, gpus
from tfdist import TfdistError
from tfdist.hardware.description import Gpu, Hardware
from tfdist.planning.decide import decide, needs_profile, needs_split
from tfdist.planning.facts import Facts, Request, StepTraits
from tfdist.planning.plan_checks import plan_warnings
from tfdist.planning.reasons import Why
from tfdist.planning.splitting import SplitFacts, Unproven

LAPTOP = Hardware("tensorflow")
ONE_GPU = Hardware("tensorflow", ("GPU:0",))
TWO_GPUS = Hardware("tensorflow", ("GPU:0", "GPU:1"))
REHEARSAL = Hardware("tensorflow", ("CPU:0", "CPU:1"))
RANKS = Hardware("tensorflow", launcher="Open MPI", processes=2, joined=("multi_worker",))

SORT = Unproven('layer "experts" (Experts)', "TopKV2")
SMALL = SplitFacts(work=1e7, share=1, sent_bytes=MB, exchanges=1)
LARGE = SplitFacts(work=1e12, share=1, sent_bytes=100 * MB, exchanges=1)
EAGER = StepTraits(eager=Why.RUNS_EAGERLY())


def facts(jit_compile=False, **more):
    footprint = replace(MODEL, jit_compile=jit_compile)
    return Facts(**{"rows": 256, "footprint": footprint, **more})


def planned(hardware, step=None, **request):
    return decide(hardware, step or facts(), Request(**request))


def warned(hardware, step, **request):
    plan = planned(hardware, step, **request)
    return " ".join(map(str, plan_warnings(hardware, step, Request(**request), plan)))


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
    plan = planned(hardware, strategy=requested)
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
        planned(hardware, strategy=requested)


@pytest.mark.parametrize(
    ("split", "strategy", "said"),
    [
        (SMALL, "single", "0.01 GFLOP is too small"),
        (LARGE, "mirrored", "found 2 GPUs;"),
        (replace(LARGE, sent_bytes=2000 * MB), "single", "too small"),
        (replace(LARGE, share=0.6, unproven=(SORT,)), "mirrored", "60% of the work is split"),
        (replace(LARGE, share=0.3, unproven=(SORT,)), "mirrored", f"whole batch: {SORT}"),
        (replace(LARGE, share=0.05, unproven=(SORT,)), "single", f"move {SORT} into the loss"),
    ],
)
def test_auto_takes_several_gpus_only_where_the_count_of_work_gains(split, strategy, said):
    plan = planned(TWO_GPUS, facts(split=split))
    assert plan.strategy == strategy and said in plan.reason
    assert plan.split_share == (split.share if strategy == "mirrored" else 0)


def test_a_quicker_link_makes_a_smaller_step_worth_splitting():
    step = facts(split=replace(LARGE, sent_bytes=2000 * MB))
    linked = replace(TWO_GPUS, gpus=(Gpu("V100", link="NVLink"),) * 2)
    assert planned(linked, step).strategy == "mirrored"


def test_on_jax_the_work_is_counted_from_the_profile():
    hardware = replace(TWO_GPUS, backend="jax")
    few, many = (planned(hardware, facts(rows=rows)) for rows in (32, 4096))
    assert (few.strategy, few.split_share) == ("single", 0)
    assert (many.strategy, many.split_share) == ("mirrored", 1)


def test_a_small_step_stays_on_devices_that_were_named_or_that_it_needs():
    step = facts(split=SMALL)
    assert planned(TWO_GPUS, step, strategy="mirrored").replicas == 2
    assert planned(REHEARSAL, step).replicas == planned(RANKS, step).replicas == 2
    assert planned(gpus(2, 500, "tensorflow"), step).replicas == 2


def test_validation_keeps_to_the_devices_of_training():
    training = planned(TWO_GPUS, facts(split=LARGE))
    validation = planned(TWO_GPUS, facts(mode="test", split=SMALL), keep=training.topology)
    assert validation.topology == training.topology


def test_the_printed_plan_names_every_unproven_op():
    ops = tuple(Unproven(f'layer "mix{index}" (Mix)', "Cumsum") for index in range(7))
    plan = planned(REHEARSAL, facts(split=replace(LARGE, share=0.7, unproven=ops)))
    assert "and 3 more" in plan.headline and all(str(op) in str(plan) for op in ops)
    saved = json.loads(json.dumps(plan.as_dict()))
    assert saved["reason"] == plan.reason and saved["unproven"][6]["op"] == "Cumsum"


def test_what_is_not_proven_takes_memory_for_the_whole_batch():
    hardware = gpus(2, 500, "tensorflow")
    assert not warned(hardware, facts(split=LARGE), strategy="mirrored")
    half = facts(split=replace(LARGE, share=0.5))
    assert "model-too-large" in warned(hardware, half, strategy="mirrored")


def test_only_the_exact_size_of_the_variables_refuses_a_model():
    # They take 240 MB, and by the estimate a step takes 401 MB.
    assert planned(gpus(1, 239)).fits is False
    assert planned(gpus(1, 240)).fits is None and "an estimate" in warned(gpus(1, 240), facts())


@pytest.mark.parametrize(
    ("hardware", "step", "request_", "needed"),
    [
        (ONE_GPU, facts(), {}, False),
        (ONE_GPU, facts(), {"micro_batch_size": 8}, True),
        (ONE_GPU, facts(), {"micro_batch_size": 256}, False),
        (ONE_GPU, facts(ran_out_at=256), {}, True),
        (gpus(1, 500, "tensorflow"), facts(), {}, True),
        (TWO_GPUS, facts(), {}, True),
        (TWO_GPUS, facts(), {"strategy": "single"}, False),
        (RANKS, facts(traits=EAGER), {}, False),
        (gpus(2, 1000), facts(), {}, False),
    ],
)
def test_the_graph_is_analysed_only_for_replicas_or_micro_batches(hardware, step, request_, needed):
    assert needs_split(hardware, step, Request(**request_)) == needed


def test_a_step_that_clearly_fits_is_profiled_only_to_count_its_work():
    step = facts(footprint=replace(MODEL, profile=None), high_memory_estimate=900 * MB)
    machines = gpus(1, 1000), gpus(2, 1000, "tensorflow"), gpus(2, 1000), gpus(1, 800)
    assert [needs_profile(each, step, Request()) for each in machines] == [False, False, True, True]


def test_a_pipeline_gives_batch_normalization_the_whole_batch_unless_told_otherwise():
    def outcome(step, **request):
        request = Request(strategy="pipeline", **request)
        plan = decide(TWO_GPUS, step, request)
        return plan.micro_batch_size, len(list(plan_warnings(TWO_GPUS, step, request, plan)))

    assert outcome(facts()) == (32, 0)
    assert outcome(facts(batch_norm="bn")) == (None, 0)
    assert outcome(facts(batch_norm="bn"), micro_batch_size=16) == (16, 1)


def test_auto_splits_or_warns_of_a_model_whose_statistics_micro_batches_would_change():
    step = facts(batch_norm="bn")
    assert planned(gpus(2, 410)).micro_batch_size and planned(gpus(1, 500)).micro_batch_size
    split = planned(gpus(2, 410), step)
    assert (split.strategy, split.micro_batch_size, split.fits) == ("sharded", None, None)
    assert "micro_batch_size" in warned(gpus(1, 500), step)
    assert planned(gpus(1, 500), step, micro_batch_size=64).fits is None


def test_running_out_of_memory_halves_the_rows_at_once():
    assert planned(ONE_GPU, facts(ran_out_at=25)).micro_batch_size == 13
    assert planned(ONE_GPU, facts(ran_out_at=25, batch_norm="bn")).micro_batch_size is None


@pytest.mark.parametrize(
    ("hardware", "step", "xla"),
    [
        (LAPTOP, facts(), True),
        (LAPTOP, facts(traits=StepTraits(convolutions=True)), False),
        (LAPTOP, facts(True, traits=StepTraits(convolutions=True)), True),
        (LAPTOP, facts(half_precision=True), False),
        (LAPTOP, facts(traits=StepTraits(checks_data=True)), False),
        (LAPTOP, facts(mode="test"), False),
        (Hardware("tensorflow", xla_linked=False), facts(True), False),
        (REHEARSAL, facts(), False),
        (ONE_GPU, facts(True, traits=StepTraits(convolutions=True), batch_norm="bn"), True),
        (ONE_GPU, facts(False), False),
        (ONE_GPU, facts(True, traits=StepTraits(xla_obstacle=Why.HANDLES_TEXT())), False),
        (ONE_GPU, facts(True, xla_refused=True), False),
        (TWO_GPUS, facts(True), True),
        (TWO_GPUS, facts(True, batch_norm="bn"), True),
        (TWO_GPUS, facts(True, traits=EAGER), False),
    ],
)
def test_xla_is_used_where_it_is_linked_and_wins(hardware, step, xla):
    assert planned(hardware, step).xla == xla


def test_a_brief_call_does_without_xla_unless_that_would_change_its_draws():
    assert not planned(LAPTOP, steps=10).xla and planned(LAPTOP, steps=1000).xla
    assert planned(LAPTOP, facts(traits=StepTraits(draws_random=True)), steps=10).xla


UNSPLIT = replace(LARGE, share=0.4, unproven=(SORT,))
TPU = Hardware("tensorflow", ("TPU:0", "TPU:1"))
TPU_HOSTS = replace(TPU, launcher="Open MPI", processes=2, joined=("mesh",))
CALLS_PYTHON = StepTraits(xla_obstacle=Why.CALLS_PYTHON())


@pytest.mark.parametrize(
    ("hardware", "step", "strategy", "replicas", "bridged"),
    [
        (TPU, facts(), "tpu", 2, True),
        (TPU_HOSTS, facts(), "tpu", 4, True),
        (replace(TPU, mesh_obstacle="TPU taken"), facts(), "tpu", 2, False),
        (TWO_GPUS, facts(True, split=LARGE), "mirrored", 2, False),
        (TWO_GPUS, facts(True, split=UNSPLIT), "mesh", 2, True),
        (TWO_GPUS, facts(True, split=replace(SMALL, share=0.1)), "single", 1, False),
        (TWO_GPUS, facts(False, split=UNSPLIT), "mirrored", 2, False),
        (TWO_GPUS, facts(True, split=UNSPLIT, traits=CALLS_PYTHON), "mirrored", 2, False),
        (TWO_GPUS, facts(True, split=UNSPLIT, xla_refused=True), "mirrored", 2, False),
        (REHEARSAL, facts(split=replace(SMALL, share=0.1)), "mesh", 2, True),
    ],
)
def test_auto_takes_a_mesh_where_replicas_cannot_do_the_work(
    hardware, step, strategy, replicas, bridged
):
    plan = planned(hardware, step)
    assert (plan.strategy, plan.replicas, plan.bridged) == (strategy, replicas, bridged)


def test_without_jax_the_plan_says_what_it_would_gain_and_a_mesh_is_refused():
    hardware = replace(TWO_GPUS, mesh_obstacle="no JAX")
    plan = planned(hardware, facts(True, split=UNSPLIT))
    assert plan.strategy == "mirrored" and 'pip install "jax[cuda12]"' in plan.reason
    assert "pip" not in planned(hardware, facts(True, split=LARGE)).reason
    for strategy in ("mesh", "sharded"):
        with pytest.raises(TfdistError, match=r"JAX is not installed\. Run `pip install jax`"):
            planned(hardware, strategy=strategy)
