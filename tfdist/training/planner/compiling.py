"""Asking XLA's CUDA compiler how much memory a plan needs, even if its GPUs are absent."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace

import keras

from tfdist.data.batch import Batch
from tfdist.errors import HardwareError, TfdistError
from tfdist.hardware.builds import find_builds
from tfdist.hardware.catalogue import Device
from tfdist.hardware.description import Hardware
from tfdist.model.refusal import model_errors
from tfdist.planning.decide import decide
from tfdist.planning.facts import Facts, Request
from tfdist.planning.forecast import memory_model_of
from tfdist.planning.plan import Plan
from tfdist.planning.plan_checks import retry_obstacle
from tfdist.planning.strategy import choose_strategy, strategy_obstacle
from tfdist.training.call import hardware_for
from tfdist.training.planner.query import Query

# Compiling takes about a third of a second for each of a model's weight arrays, on each machine.
_MOST_ARRAYS_UNASKED = 100
_ESTIMATED = "Memory is an estimate, because"


@dataclass(frozen=True)
class CompiledEstimate:
    facts: Facts
    plan: Plan
    # The bytes that one device needs, or None if the compiler gave no figure.
    peak: int | None = None
    notes: tuple[str, ...] = ()


class Compiler:
    """Access to the CUDA compiler for one query. It traces `twin` on rows like `example`."""

    def __init__(self, twin: keras.Model, example: Batch, query: Query) -> None:
        self._twin, self._example, self._query = twin, example, query
        installed = find_builds(tuple(sys.path)).can_reach("jax", "GPU")
        if query.compiler and not installed:
            raise HardwareError(
                "The compiler was asked for, but JAX's CUDA plugin is not installed. Run "
                '`pip install "jax[cuda12]"`; it needs no GPU.'
            )
        self._is_available = installed and query.compiler is not False

    def ask(
        self, hardware: Hardware, facts: Facts, plan: Plan, device: Device | None
    ) -> CompiledEstimate:
        """Compile for the plan's peak memory, shrinking micro-batches as `fit` would if needed."""
        if not self._is_available or hardware.reached != "GPU":
            return CompiledEstimate(facts, plan)
        room, estimate = hardware.device_memory, memory_model_of(plan, facts).memory(1)
        if room and estimate.weights + estimate.optimizer > room:  # this part is exact already
            return CompiledEstimate(facts, plan)
        if obstacle := self._obstacle(plan, device):
            return CompiledEstimate(facts, plan, notes=(f"{_ESTIMATED} {obstacle}.",))
        assert device is not None
        try:
            return self._halving(hardware, facts, plan, device)
        # JAX raises a RuntimeError for whatever XLA or its plugin refuses.
        except model_errors(TfdistError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:300]
            return CompiledEstimate(facts, plan, notes=(f"{_ESTIMATED} compiling failed: {cause}",))

    def _halving(
        self, hardware: Hardware, facts: Facts, plan: Plan, device: Device
    ) -> CompiledEstimate:
        request = Request(keep=plan.topology)
        while True:
            peak = self._peak(plan, device)
            rows = plan.micro_batch_size or plan.rows_a_device(facts.rows)
            fits = peak <= (hardware.device_memory or peak)
            if fits or retry_obstacle(facts, request, plan, rows):
                return CompiledEstimate(facts, plan, peak)
            fewer = replace(facts, ran_out_at=rows)
            smaller = decide(hardware, fewer, request)
            if not smaller.micro_batch_size:
                return CompiledEstimate(facts, plan, peak)
            facts, plan = fewer, smaller

    def _peak(self, plan: Plan, device: Device) -> int:
        from tfdist.engines.mesh.absent import compile_only_gpus, without_driver
        from tfdist.engines.mesh.steps import peak_bytes
        from tfdist.training.planner.dry_run import DryRun

        if plan.backend == "tensorflow":  # JAX starts only once, so start it as a later `fit` needs
            from tfdist.engines.tf.bridge.trial import open_bridge

            here = hardware_for("auto")
            with nullcontext() if here.gpus else without_driver():
                open_bridge(self._twin, here, choose_strategy(here, "mesh"))
        program = DryRun(
            self._twin,
            "train",
            self._example,
            self._query.run.batch_size,
            compile_only_gpus(device, plan.replicas),
            sharded=plan.strategy == "sharded",
            micro_batch_size=plan.micro_batch_size,
        )
        return peak_bytes(program.compile().memory_analysis())

    def _obstacle(self, plan: Plan, device: Device | None) -> str | None:
        if not (device and device.compute_capability and device.multiprocessors):
            return "the catalogue lacks this GPU's compute_capability and multiprocessors"
        if not plan.xla:
            return "the step runs without XLA"
        if plan.replicas > 1 and not plan.on_mesh:
            return f'"{plan.strategy}" is not one program that XLA compiles'
        if plan.backend == "tensorflow":
            here = hardware_for("auto")
            if obstacle := strategy_obstacle(here, "mesh"):
                return obstacle.rstrip(".")
        named = [each for each in self._query.machines.values() if each]
        machines = max(1, sum(each.device.kind == "GPU" for each in named))
        if not self._query.compiler and machines * len(self._twin.weights) > _MOST_ARRAYS_UNASKED:
            return "compiling would take long. Pass compiler=True or --compiler to wait for it"
        return None
