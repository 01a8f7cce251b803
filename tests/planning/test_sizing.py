"""Memory and the choices that follow from it, for models and machines that need not be here."""

from dataclasses import replace

import pytest

from tfdist.hardware.catalogue import load_catalogue
from tfdist.hardware.description import Hardware
from tfdist.planning.dataflow import Profile, QuadraticInRows, WeightSegment
from tfdist.planning.layouts import Array, tiled_bytes
from tfdist.planning.memory import Footprint, MemoryModel
from tfdist.planning.plan import POOLED, Memory
from tfdist.planning.remedies import too_large
from tfdist.planning.sizing import fit_to_memory, largest_batch
from tfdist.planning.strategy import choose_strategy

MB = 10**6
# Twenty weights of 4 MB under Adam: 320 MB of state, and 1 MB of activations for a row.
KERNEL = Array((1000, 1000), 4 * MB, trains=True)
MODEL = Footprint(
    weights=(KERNEL,) * 20,
    optimizer=tuple(Array(KERNEL.shape, 4 * MB, follows=index // 2) for index in range(40)),
    scores_by_row=True,
    profile=Profile(
        activations=QuadraticInRows(per_row=MB),
        cpu_scratch=0,
        unfused_scratch=0,
        output_bytes=MB / 10,
        flops=QuadraticInRows(per_row=120e6),
        traffic=QuadraticInRows(per_row=3 * MB),
        kernels=100,
        written_kernels=100,
        uses=tuple(WeightSegment(index, 2e6, MB / 20, 4000) for index in range(20)),
    ),
)


def gpus(count, megabytes, backend="jax", **more):
    names = tuple(f"GPU:{index}" for index in range(count))
    return Hardware(backend, names, device_memory=megabytes * MB, **more)


def sized(hardware, batch_size=256, model=MODEL, splits=POOLED):
    return fit_to_memory(model, choose_strategy(hardware, "auto"), hardware, batch_size, splits)


@pytest.mark.parametrize(
    ("hardware", "strategy", "micro_batch_size"),
    [
        (gpus(1, 576), "single", None),
        (gpus(1, 575), "single", 128),
        (gpus(1, 410), "single", 10),
        (gpus(4, 384), "mirrored", None),
        (gpus(2, 410), "mirrored", 10),
        (gpus(4, 383), "sharded", None),
        (gpus(4, 120), "sharded", 13),
        (gpus(4, 300, "tensorflow"), "sharded", None),
        (gpus(4, 120, "tensorflow"), "sharded", 13),
        (gpus(4, 117, "tensorflow", mesh_obstacle="no JAX"), "pipeline", None),
        (gpus(4, 108, "tensorflow", mesh_obstacle="no JAX"), "pipeline", 7),
    ],
)
def test_a_model_is_split_only_if_micro_batches_cannot_save_it(
    hardware, strategy, micro_batch_size
):
    memory_model, rows, memory, fits = sized(hardware)
    plan = memory_model.topology
    assert (plan.strategy, rows, fits) == (strategy, micro_batch_size, True)
    assert memory.total <= hardware.device_memory
    assert ("does not fit on one" in plan.reason) == (strategy in ("sharded", "pipeline"))


def test_ranks_are_sharded_on_a_mesh_of_all_their_devices_and_never_pipelined():
    ranks = gpus(
        2, 300, "tensorflow", launcher="Open MPI", processes=4, joined=("multi_worker", "mesh")
    )
    plan = sized(ranks).topology
    assert (plan.strategy, plan.bridged, plan.ranks, plan.replicas) == ("sharded", True, 4, 8)
    assert not sized(replace(ranks, joined=("multi_worker",))).fits


def test_nothing_is_split_against_the_users_word_or_on_a_tpu_that_tensorflow_holds():
    assert not sized(gpus(4, 300), splits=()).fits
    tpu = Hardware("tensorflow", ("TPU:0", "TPU:1"), device_memory=300 * MB)
    assert sized(tpu).fits and not sized(replace(tpu, mesh_obstacle="TPU taken")).fits


def test_a_weight_that_does_not_divide_stays_whole_on_each_device():
    odd = Array((7, 11), 308, trains=True)
    model = Footprint(weights=(KERNEL, odd), optimizer=(KERNEL, odd))
    memory = MemoryModel(model, choose_strategy(gpus(4, 1), "sharded")).memory(4)
    assert memory == Memory(MB + 308, MB + 308, MB + 308, 6 * MB)


def test_micro_batches_hold_all_outputs_unless_the_loss_is_by_row():
    plan = choose_strategy(gpus(1, 1), "auto")
    by_row, coupled = (
        MemoryModel(replace(MODEL, scores_by_row=flag), plan).memory(100, 10)
        for flag in (True, False)
    )
    assert by_row == Memory(80 * MB, 160 * MB, 160 * MB, 10 * MB)
    assert coupled.activations == 30 * MB


def test_the_largest_batch_is_the_last_that_fits_whole():
    memory_model = MemoryModel(MODEL, choose_strategy(gpus(2, 1), "auto"))
    assert [largest_batch(memory_model, room * MB) for room in (320, 321, 400)] == [0, 2, 160]


def test_a_refusal_names_only_remedies_that_fit():
    def refusal(hardware, splits=POOLED):
        plan, machines = choose_strategy(hardware, "auto"), load_catalogue().machines.values()
        return too_large(MODEL, plan, hardware, 256, splits, machines)

    near = refusal(gpus(1, 300))
    assert "needs 401 MB" in near.message and "may use 300 MB" in near.message
    for remedy in ("Adafactor", "bfloat16", "2 devices", "kaggle-t4x2"):
        assert remedy in near.fix
    far = refusal(gpus(1, 70)).fix
    assert "8 devices" in far and not any(w in far for w in ("Adafactor", "bfloat16", "batch"))
    assert 'strategy="sharded"' in refusal(gpus(4, 300), splits=()).fix


def test_where_no_one_change_is_enough_the_refusal_says_what_is():
    def fix(model, megabytes):
        hardware = gpus(1, megabytes)
        return too_large(model, choose_strategy(hardware, "auto"), hardware, 256, POOLED, ()).fix

    assert "together with" in fix(MODEL, 130) and "together with" not in fix(MODEL, 300)
    long_rows = replace(
        MODEL, profile=replace(MODEL.profile, activations=QuadraticInRows(per_row=1e12))
    )
    assert fix(long_rows, 500).startswith("Activations take 1 TB with one row. Use shorter rows")


def test_a_refusal_does_not_blame_activations_that_a_pipeline_has_room_for():
    hardware = gpus(16, 15, "tensorflow", mesh_obstacle="no JAX")
    model = replace(
        MODEL, profile=replace(MODEL.profile, activations=QuadraticInRows(per_row=40 * MB))
    )
    model = replace(model, variable_dtype="bfloat16")
    plan = choose_strategy(hardware, "auto")
    assert too_large(model, plan, hardware, 256, POOLED, ()).fix.startswith("Use a smaller model")


@pytest.mark.parametrize(
    ("shape", "itemsize", "expected"),
    [
        ((1024, 256), 4, 1024 * 256 * 4),
        ((1001, 10), 4, 1008 * 128 * 4),
        ((1000,), 4, 4096),
        ((60, 28, 28, 1), 1, 60 * 28 * 32 * 128),
    ],
)
def test_a_tpu_pads_the_last_two_axes_to_its_tiles(shape, itemsize, expected):
    assert tiled_bytes(shape, itemsize) == expected
