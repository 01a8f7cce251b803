"""Check `tfdist.plan` against XLA's memory figure and against real runs, and time it at scale."""

from __future__ import annotations

import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from absl import app, flags

import tfdist

_PARTS = flags.DEFINE_list("parts", "memory,time,scale", "Which to run; gpu needs jax[cuda12].")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed runs of each model.", lower_bound=1)
_SECONDS = flags.DEFINE_float("seconds", 10, "Of steps in a timed run.", lower_bound=1)
_BACKEND = flags.DEFINE_enum("backend", "tensorflow", ["tensorflow", "jax"], "Keras's backend.")

_TOLERANCE, _GPU_TOLERANCE = 0.25, 0.15
# Models, by their function's name, and their batch sizes.
_SIZED = {"mlp": 2048, "cnn": 64, "transformer": 32, "normalized_mlp": 2048, "lstm": 256}
# These had no part in working out the estimate's rules.
_SIZED |= {"strided_cnn": 64, "encoder": 32}
_TIMED = {"mlp": 128, "cnn": 32, "transformer": 16}
_MACHINES = [None, "kaggle-cpu", "kaggle-t4x2", "kaggle-p100", "kaggle-tpu-v3-8", "8xA100-80GB"]


def compare_memory() -> None:
    from benchmarks import planned_models
    from benchmarks.compiler_figure import compiled_activations

    print(f"\n{'Activations':<16}{'planned MB':>11}{'XLA MB':>9}{'ratio':>7}")
    for name, rows in _SIZED.items():
        model = getattr(planned_models, name)()
        model.jit_compile = True
        planned = tfdist.plan(model, "kaggle-cpu", batch_size=rows).memory.activations
        compiled = compiled_activations(model, *planned_models.data_for(model, rows))
        ratio = planned / compiled
        print(f"{name:<16}{planned / 1e6:11.1f}{compiled / 1e6:9.1f}{ratio:7.2f}{_verdict(ratio)}")


def compare_gpu_memory() -> None:
    from benchmarks import planned_models

    print(f"\n{'Memory on a T4':<16}{'estimate MB':>12}{'XLA MB':>9}{'ratio':>7}")
    for name, rows in planned_models.GPU_BATCHES.items():
        with tfdist.lazy():
            model = getattr(planned_models, name)()
        plans = [tfdist.plan(model, "T4", batch_size=rows, compiler=each) for each in (False, True)]
        if not plans[1].compiled:
            raise SystemExit(" ".join(plans[1].notes))
        estimate, compiled = (plan.bytes_per_device / 1e6 for plan in plans)
        verdict = _verdict(estimate / compiled, _GPU_TOLERANCE)
        print(f"{name:<16}{estimate:12.1f}{compiled:9.1f}{estimate / compiled:7.2f}{verdict}")


def compare_time() -> None:
    from benchmarks import planned_models

    print(f"\n{'Time':<16}the middle of the plan's range over the time of `fit`, round by round")
    for name, batch_size in _TIMED.items():
        build, ratios = getattr(planned_models, name), []
        sizes = {"batch_size": batch_size, "rows": 50 * batch_size}
        epoch = 50 * tfdist.plan(build(), **sizes).step_seconds.low
        epochs = max(1, round(_SECONDS.value / epoch))
        for _round in range(_ROUNDS.value):
            model = build()
            data = planned_models.data_for(model, sizes["rows"])
            planned = statistics.mean(tfdist.plan(model, epochs=epochs, **sizes).seconds)
            began = time.perf_counter()
            tfdist.fit(model, *data, batch_size, epochs, verbose=0)
            ratios.append(planned / (time.perf_counter() - began))
        worst = max(ratios, key=lambda ratio: abs(ratio - 1))
        print(f"{name:<16}{' '.join(f'{ratio:.2f}' for ratio in ratios)}{_verdict(worst)}")


def plan_at_scale(backend: str) -> tuple[int, float, int]:
    """In a process of its own: the parameters, and the seconds and peak bytes, imports included."""
    began = time.perf_counter()
    tfdist.setup(backend=backend)
    from benchmarks.planned_models import transformer

    with tfdist.lazy():
        model = transformer(blocks=40, width=5120, heads=40, length=1024, words=50257)
    tfdist.plan(model, _MACHINES, rows=100_000)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return model.count_params(), time.perf_counter() - began, peak


def _verdict(ratio: float, tolerance: float = _TOLERANCE) -> str:
    return f"  within {tolerance:.0%}: {'met' if abs(ratio - 1) <= tolerance else 'MISSED'}"


def main(_: list[str]) -> None:
    if unknown := set(_PARTS.value) - {"memory", "gpu", "time", "scale"}:
        raise app.UsageError(f"--parts has {', '.join(unknown)}. Name memory, gpu, time or scale.")
    if "scale" in _PARTS.value:  # first, because a child begins with its parent's peak
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            parameters, seconds, peak = pool.submit(plan_at_scale, _BACKEND.value).result()
        verdict = "met" if seconds < 30 and peak < 2e9 else "MISSED"
        print(
            f"{parameters / 1e9:.1f} billion parameters on {len(_MACHINES)} machines: "
            f"{seconds:.1f} s, {peak / 1e9:.2f} GB  under 30 s and 2 GB: {verdict}"
        )
    tfdist.setup(backend=_BACKEND.value)
    if "memory" in _PARTS.value:
        compare_memory()
    if "gpu" in _PARTS.value:
        compare_gpu_memory()
    if "time" in _PARTS.value:
        compare_time()


if __name__ == "__main__":
    app.run(main)
