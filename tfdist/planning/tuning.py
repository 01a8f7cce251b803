"""Choosing whether XLA compiles a step."""

from __future__ import annotations

from tfdist.hardware.description import Hardware, is_cpu
from tfdist.planning.facts import Facts, Request
from tfdist.planning.plan import Topology
from tfdist.planning.reasons import Reason, Why

# In fewer steps, XLA's compilation would be most of the call.
BRIEF_STEPS = 50


def choose_xla(
    hardware: Hardware, facts: Facts, request: Request, topology: Topology, in_micro_batches: bool
) -> tuple[bool, Reason]:
    traits = facts.traits
    splits_nothing = facts.split is not None and not facts.split.share
    if (topology.backend, topology.strategy) == ("tensorflow", "tpu"):
        return True, Why.XLA_ON_TPU()
    if topology.bridged and not traits.eager:
        return True, Why.XLA_ON_MESH()
    if not hardware.xla_linked:
        return False, Why.XLA_NOT_LINKED()
    if obstacle := traits.eager or traits.xla_obstacle:
        return False, Why.NO_XLA(obstacle)
    if topology.backend == "jax":
        return True, Why.JAX_COMPILES()
    if facts.xla_refused:
        return False, Why.XLA_REFUSED()
    if topology.strategy == "pipeline" and splits_nothing:
        return False, Why.XLA_CANNOT_SPAN()
    if facts.footprint.jit_compile:
        return True, Why.JIT_COMPILE_ON()
    # With a GPU, Keras turns "auto" into True, so False is the user's choice.
    if not is_cpu(topology.devices[0]):
        return False, Why.JIT_COMPILE_OFF()
    # The same seed gives other draws under XLA, and those must not depend on a call's length.
    brief = request.steps is not None and request.steps < BRIEF_STEPS and not traits.draws_random
    against = {
        Why.XLA_ONLY_IN_TRAINING: facts.mode != "train",
        Why.XLA_SLOWS_CONVOLUTIONS: traits.convolutions,
        Why.XLA_LOSES_EXTREMES: traits.extremes,
        Why.XLA_SKIPS_CHECKS: traits.checks_data,
        Why.XLA_ROUNDS_OTHERWISE: facts.half_precision,
        Why.XLA_SLOWS_SPLIT: topology.replicas > 1 or in_micro_batches,
        Why.TOO_FEW_STEPS: brief,
    }
    why = next((why for why, applies in against.items() if applies), Why.XLA_PAYS)
    return why is Why.XLA_PAYS, why()
