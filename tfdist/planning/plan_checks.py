"""Errors and warnings about a plan that cannot run, or that differs from what was asked for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tfdist.errors import CheckError, Finding, InputError
from tfdist.hardware.catalogue import Machine
from tfdist.hardware.description import Hardware
from tfdist.planning.decide import first_topology, footprint_for, splits_allowed
from tfdist.planning.facts import Facts, Request
from tfdist.planning.gain import MOST_OF_THE_WORK
from tfdist.planning.memory import MemoryModel
from tfdist.planning.plan import Plan
from tfdist.planning.reasons import Listing, Why
from tfdist.planning.remedies import micro_batch_too_large, too_large
from tfdist.planning.sizing import fit_to_memory
from tfdist.planning.strategy import choose_strategy


def refusal_for_size(
    hardware: Hardware, facts: Facts, request: Request, machines: Iterable[Machine]
) -> CheckError:
    """Return the error for a step that cannot fit in memory. It may suggest one of `machines`."""
    footprint, topology = footprint_for(facts, request), first_topology(hardware, facts, request)
    return CheckError(
        too_large(
            footprint, topology, hardware, facts.rows, splits_allowed(facts, request), machines
        )
    )


def require_stages(facts: Facts, request: Request) -> None:
    """Raise InputError if training asks for "pipeline" but the model cannot be cut into stages."""
    if request.strategy != "pipeline" or facts.mode != "train":
        return
    if facts.traits.eager:
        raise cannot_cut(facts.traits.eager)
    if sum(len(weight.shape) > 1 for weight in facts.footprint.weights) < 2:
        raise cannot_cut("it has fewer than two layers with weights")


def cannot_cut(cause: object) -> InputError:
    return InputError(
        f'strategy="pipeline" cannot cut this model into stages, because {cause}. Pass '
        'strategy="sharded", which splits the weights of any model that XLA compiles.'
    )


def plan_warnings(
    hardware: Hardware, facts: Facts, request: Request, plan: Plan
) -> Iterator[Finding | str]:
    offered = choose_strategy(hardware, request.strategy).replicas
    if facts.traits.eager and offered > 1:
        yield _eager_warning(facts, plan, offered)
    for reason in plan.step_reasons:
        # With BatchNormalization the whole batch is the default, and the plan's reason says so.
        if reason.kind is Why.WHOLE_BATCH and (request.micro_batch_size or not facts.batch_norm):
            yield (
                f"The {facts.mode} step works on all of a batch at once, not in micro-batches, "
                f"because {reason.details[0]}. The result is that of stock Keras; if memory is "
                "short, lower batch_size."
            )
    if (room := hardware.device_memory) is not None and facts.high_memory_estimate > room:
        memory = MemoryModel(footprint_for(facts, request), plan.topology).memory
        if not request.micro_batch_size and memory(facts.rows, plan.micro_batch_size).total > room:
            (finding,) = refusal_for_size(hardware, facts, request, ()).args
            cause = f"{finding.message} That is an estimate, so the step is tried all the same."
            yield replace(finding, severity="warning", message=cause)
    if request.micro_batch_size:
        yield from _micro_batch_warnings(hardware, facts, request, plan)


def retry_obstacle(facts: Facts, request: Request, plan: Plan, rows: int) -> str | None:
    """Return advice if a step that ran out of memory at `rows` cannot retry with fewer, or None."""
    smaller = f"micro_batch_size={-(-rows // 2)}"
    if rows == 1:
        return 'Use shorter rows, mixed precision, or strategy="sharded" on more devices.'
    if request.micro_batch_size:
        return f'Pass {smaller}, or "auto".'
    if facts.batch_norm:
        return (
            f'Lower batch_size, or pass {smaller} if BatchNormalization "{facts.batch_norm}" may '
            "take its statistics from each micro-batch, which gives another model."
        )
    if plan.ranks > 1:
        return f"The ranks cannot retry a step together: pass {smaller}."
    return None


def _eager_warning(facts: Facts, plan: Plan, offered: int) -> str:
    where = f"on one device, not on {offered}"
    choice = '; pass strategy="single" to choose this yourself'
    if plan.ranks > 1:
        where, choice = "whole on each rank, at the speed of one", ""
    elif plan.strategy == "pipeline":
        where = "on one device at a time, where each weight lies"
    return (
        f"The {facts.mode} step runs {where}, because {facts.traits.eager}. The result is that of "
        f"stock Keras{choice}."
    )


def _micro_batch_warnings(
    hardware: Hardware, facts: Facts, request: Request, plan: Plan
) -> Iterator[Finding | str]:
    asked, room = request.micro_batch_size, hardware.device_memory
    if plan.micro_batch_size and facts.batch_norm:
        yield (
            f'BatchNormalization "{facts.batch_norm}" takes its statistics from micro-batches of '
            f"{asked} rows, so the model differs from one device's. For the same model, leave out "
            "micro_batch_size, freeze the layer, or use LayerNormalization or GroupNormalization."
        )
    if plan.micro_batch_size and facts.split and facts.split.share < MOST_OF_THE_WORK:
        yield (
            f"Micro-batches save little memory here, because {1 - facts.split.share:.0%} of the "
            f"{facts.mode} step's work needs all of a batch at once: {Listing(plan.unproven)}. "
            "If memory is short, lower batch_size."
        )
    if asked and room is not None and facts.high_memory_estimate > room:
        sizing = fit_to_memory(
            footprint_for(facts, request), plan.topology, hardware, facts.rows, ()
        )
        if (needed := sizing.memory_model.memory(facts.rows, asked).total) > room:
            yield micro_batch_too_large(asked, needed, sizing, room)
