"""XLA options, where the defaults give a wrong result, fail or use far too much memory."""

from __future__ import annotations

from functools import cache
from typing import Any

import jax

from tfdist.engines.mesh.mesh import Mesh


def gpu_options(mesh: Mesh) -> dict[str, Any]:
    # Triton's products can fail to compile beside an uneven batch's padding, so cuBLAS does them.
    return {"xla_gpu_enable_triton_gemm": False} if mesh.platform == "gpu" and mesh.size > 1 else {}


def cpu_options(trains_through_extreme: bool, sharded: bool) -> dict[str, Any]:
    # That pass would remove, before fusion, the barriers that keep the gradient of a max right.
    options, passes_off = {}, ["cse_barrier_expander"]
    if trains_through_extreme:
        # With no barrier, as in a step of TensorFlow's, only a step without fusion is safe.
        # XLA fuses a value's arithmetic into each of its readers, and may round each copy
        # differently. The gradient of a max then finds no element that equals the max, and is lost.
        passes_off.append("fusion")
    if sharded:
        # Otherwise XLA gathers all weights first, and keeps all gradients whole for one sum.
        passes_off.append("cpu-all-reduce-combiner")
        options.update(_frugal_scheduler())
    return options | {"xla_disable_hlo_passes": ",".join(passes_off)}


@cache
def _frugal_scheduler() -> dict[str, Any]:
    """Return the option that schedules for low memory.

    Newer XLA ignores the option's older name, and older XLA refuses the newer one.
    """
    newer = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    try:
        jax.jit(abs).lower(0.0).compile(dict(newer))
    except jax.errors.JaxRuntimeError:
        return {"xla_cpu_enable_concurrency_optimized_scheduler": False}
    return newer
