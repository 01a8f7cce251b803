"""The facts that tell whether a checkpoint belongs to a call."""

from __future__ import annotations

from typing import Any

import keras

from tfdist.data.arrays import ArraySource
from tfdist.data.rank_sources import ShardedSource
from tfdist.data.source import Source
from tfdist.model.forward import is_seed
from tfdist.model.state import describe_model
from tfdist.packing import Summary, fingerprint, summarize
from tfdist.training.arguments import Arguments
from tfdist.training.call import Call
from tfdist.training.checkpoints.fingerprint import StepFingerprint, trace_program
from tfdist.training.checkpoints.settings import read_settings
from tfdist.training.runner import Runner

FIRST_RATE = "the first learning rate"


def identify(
    call: Call,
    given: Arguments,
    seed: int,
    runners: tuple[Runner, Runner | None],
    saved: dict[str, Any] | None,
) -> dict[str, Any]:
    """Describe the call's model, arguments and data. All ranks get the chief's description.

    `saved` is the checkpoint that the call resumes from, if any.
    """
    training, validation = runners
    source, plan, optimizer = training.source, training.plan, call.model.optimizer
    facts = {
        "the seed of the shuffle": seed,
        "initial_epoch": int(given.initial_epoch),
        "shuffle": str(given.shuffle or False),
        "the number of ranks with sharded_input": call.team.size if call.sharded else 1,
    }
    if isinstance(source, ArraySource):
        facts |= {"the number of rows": source.rows, "batch_size": source.batch_size}
    else:
        facts["the number of rows in the first batch"] = source.example.rows
    facts["the number of steps in an epoch"] = training.steps
    # Checkpoints of format 1 have a checksum in the place of summaries.
    has_checksum = saved is not None and "arrays" not in saved["identity"]
    data: Any = _checksum(source) if has_checksum else None
    if isinstance(source, ShardedSource):
        own = source.local_source()
        rows = own.rows if isinstance(own, ArraySource) and source.has_rows else None
        by_rank = call.team.gather("describing its data", (rows, has_checksum and _checksum(own)))
        facts |= {f"the number of rows on rank {n}": each[0] for n, each in enumerate(by_rank)}
        data = [each[1] for each in by_rank] if has_checksum else None
    # After training, as when a notebook cell is rerun, a callback may have changed the rate.
    if optimizer is not None and not keras.ops.convert_to_numpy(optimizer.iterations):
        rate = f"{float(keras.ops.convert_to_numpy(optimizer.learning_rate)):.5g}"
        facts[FIRST_RATE] = rate
    elif saved and FIRST_RATE in saved["identity"]["call"]:
        facts[FIRST_RATE] = saved["identity"]["call"][FIRST_RATE]
    is_random = any(map(is_seed, call.model.variables)) or any(
        "seed_generator" in variable.name
        for name, variable in training.step.extra_variables.items()
        if name.startswith("untracked")
    )
    # Both backends draw for the global batch, on any number of devices.
    draws = "JAX"
    if plan.backend == "tensorflow":
        draws = f"TensorFlow with XLA {'on' if plan.xla else 'off'}"
    elif plan.micro_batch_size:
        draws += f" in micro-batches of {plan.micro_batch_size} rows"
    arrays = _summaries(call, "training", source)
    arrays |= _summaries(call, "validation", validation.source) if validation else {}
    with call.team.without_stall_timeout():
        program = None if call.team.rank else fingerprint_step(call.model, training)
    identity = {
        "seed": seed,
        "model": describe_model(call.model, "train"),
        "settings": read_settings(call.model),
        "program": program,
        "call": facts,
        "data": data,
        "arrays": arrays,
        "draws": draws if is_random else None,
    }
    return dict(call.team.from_chief("describing the call", identity))


def runs_eagerly(runner: Runner) -> bool:
    return runner.supervisor.facts.traits.eager is not None


def fingerprint_step(model: keras.Model, training: Runner) -> StepFingerprint | None:
    """Return the training step's fingerprint, or None if it runs eagerly.

    An eager step is not traced: its Python may need concrete values, or keep what it is given.
    """
    return None if runs_eagerly(training) else trace_program(model, training.source.example)


def _summaries(call: Call, purpose: str, source: Source) -> dict[str, list[Summary]]:
    if not isinstance(source, ShardedSource):
        own = source.table.arrays() if isinstance(source, ArraySource) else None
        if own is None or call.team.rank:
            return {}
        with call.team.without_stall_timeout():
            return {f"the {purpose} data": list(map(summarize, own))}
    part = source.local_source()
    arrays = part.table.arrays() if isinstance(part, ArraySource) and source.has_rows else []
    by_rank = call.team.gather("describing its data", list(map(summarize, arrays)))
    return {f"the {purpose} data of rank {n}": each for n, each in enumerate(by_rank) if each}


def _checksum(source: Source) -> int | None:
    return fingerprint(source.table.arrays()) if isinstance(source, ArraySource) else None
