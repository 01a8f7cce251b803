"""Running a block on a mesh, where a step takes the model's state and returns the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tfdist.data.batch import Block
from tfdist.engines.base import Step
from tfdist.engines.exchange import time_exchange
from tfdist.engines.interrupts import uninterrupted
from tfdist.engines.mesh.programs import Programs
from tfdist.engines.mesh.state import State
from tfdist.engines.workers import others_may_run
from tfdist.errors import OutOfMemory
from tfdist.planning.plan import Plan

# A device's memory is counted with a margin, so a step that needs a little more may still run.
_MAY_FIT = 1.1


class MeshStep(Step):
    """A step that runs compiled programs on a mesh.

    `variables` are the programs' state, in order. The step does not change the `constant` ones.
    """

    def __init__(
        self,
        plan: Plan,
        variables: Sequence[Any],
        constant: Sequence[Any],
        state: State,
        programs: Programs | None,
        device_memory: int | None,
    ) -> None:
        self.plan, self._state, self._programs = plan, state, programs
        self._variables, self._constant = variables, constant
        self._device_memory = device_memory
        self._vetted: set[int] = set()
        self._values: list[Any] | None = None
        self.compilations = 0 if programs is None else len(programs)
        self.wants = "whole" if programs is None else "even share"

    def exchange_seconds(self, values: int) -> float:
        if self._programs is None or self.plan.replicas == 1:
            return 0.0
        route = "mesh", self.plan.devices, self.plan.ranks
        once = time_exchange(route, values, self._programs.mesh.summing)
        # Gathering the weights for a pass costs half a sum, as does scattering the gradients.
        return once * 1.5 if self.plan.strategy == "sharded" else once

    def run(self, block: Block, start: int, stop: int, halt_on_nan: bool) -> tuple[int, Any]:
        assert self._programs is not None
        values, bounds = self._taken(), np.array([start, stop, halt_on_nan], "int32")
        try:
            program = self._programs.find(values, block, bounds)
            self.compilations = len(self._programs)
            self._check_fits_memory(program)
            # The values are donated, so their successors must not get lost.
            with others_may_run():
                with uninterrupted(), self._programs.mesh.dtypes():
                    self._values, *results = program(values, block.table, block.order, bounds)
                result, reached = jax.device_get(results)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise OutOfMemory(unharmed=_are_whole(self._values)) from error
        return stop if reached is None else int(reached), result

    def release(self, together: bool = True) -> None:
        is_out_of_reach = self.plan.ranks > 1 and self.plan.strategy == "sharded" and not together
        with uninterrupted():
            if self._values is not None and not is_out_of_reach:
                self._state.store(self._variables, self._values, set(map(id, self._constant)))
            self._values = None

    def _taken(self) -> list[Any]:
        if self._values is None:
            self._values = self._state.take(self._variables)
        return self._values

    def _check_fits_memory(self, program: Any) -> None:
        """Raise OutOfMemory if the compiler expects the program not to fit.

        This is checked before it runs, because a step that fails may lose the donated state.
        """
        if id(program) not in self._vetted:
            self._vetted.add(id(program))
            use, room = program.memory_analysis(), self._device_memory
            if room and use and peak_bytes(use) > room:
                raise OutOfMemory(unharmed=True, worth_trying=peak_bytes(use) <= room * _MAY_FIT)


def peak_bytes(use: Any) -> int:
    """Return a program's peak memory on one device, from its `memory_analysis`."""
    fresh_outputs = use.output_size_in_bytes - use.alias_size_in_bytes
    return int(use.argument_size_in_bytes + use.temp_size_in_bytes + fresh_outputs)


def _are_whole(values: Any) -> bool:
    try:
        jax.block_until_ready(values)
    except RuntimeError:  # they were donated, or are the results of the failed step
        return False
    return True
