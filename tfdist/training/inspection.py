"""Gathering the facts about a step for `decide`, the costly ones only when they are needed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import keras

from tfdist.data.batch import Batch
from tfdist.engines.profiling import profile_step
from tfdist.hardware.description import Hardware
from tfdist.model.batch_norm import batch_norm_layers
from tfdist.model.calls import Mode
from tfdist.model.footprint import (
    footprint_of,
    high_memory_estimate,
    main_policy,
    uses_half_precision,
)
from tfdist.model.internals import all_layers
from tfdist.model.micro_batches import scores_by_row
from tfdist.planning.decide import first_topology, needs_profile, needs_split
from tfdist.planning.facts import Facts, Request, StepTraits
from tfdist.planning.reasons import Reason
from tfdist.planning.splitting import SplitFacts


def inspect_model(
    model: keras.Model, mode: Mode, example: Batch, rows: int, traits: StepTraits
) -> Facts:
    """Return the facts from a built model's layers and shapes. `rows` is the global batch size."""
    layers, footprint = all_layers(model), footprint_of(model, mode, example)
    normalizing = batch_norm_layers(layers) if mode == "train" else []
    return Facts(
        mode=mode,
        rows=max(1, rows),
        footprint=footprint,
        high_memory_estimate=high_memory_estimate(model, example, footprint),
        traits=traits,
        half_precision=uses_half_precision(layers),
        batch_norm=normalizing[0].name if normalizing else None,
    )


def with_profile(facts: Facts, model: keras.Model, mode: Mode, example: Batch) -> Facts:
    """Add the activations and arithmetic that a trace shows, or why the step has no such trace."""
    profile, policy = profile_step(model, mode, example), main_policy(model)
    footprint = replace(
        facts.footprint, compute_dtype=policy.compute_dtype, variable_dtype=policy.variable_dtype
    )
    if isinstance(profile, Reason):
        return replace(facts, footprint=footprint, profile_obstacle=profile)
    by_row = mode != "predict" and scores_by_row(model)
    return replace(facts, footprint=replace(footprint, profile=profile, scores_by_row=by_row))


def complete_facts(
    hardware: Hardware,
    facts: Facts,
    request: Request,
    add_profile: Callable[[Facts], Facts],
    analyse: Callable[[int], SplitFacts | None],
) -> Facts:
    """Add the costly facts that the decision needs. `analyse` takes the number of replicas."""
    if needs_profile(hardware, facts, request):
        facts = add_profile(facts)
    if needs_split(hardware, facts, request):
        topology = first_topology(hardware, facts, request)
        # A pipeline's stages each see every row.
        replicas = 1 if topology.strategy == "pipeline" else topology.replicas
        facts = replace(facts, split=analyse(replicas))
    return facts
