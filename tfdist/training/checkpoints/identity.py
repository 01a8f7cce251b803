"""The facts by which a checkpoint is known to belong to a call."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import keras

from tfdist.data.arrays import ArraySource
from tfdist.data.rank_sources import Sharded
from tfdist.data.source import Source
from tfdist.model.forward import is_seed
from tfdist.model.state import describe_model
from tfdist.packing import fingerprint
from tfdist.training.call import Call
from tfdist.training.runner import Runner

_FIRST_RATE = "the first learning rate"


def identify(
    call: Call, given: SimpleNamespace, seed: int, training: Runner, saved: dict[str, Any] | None
) -> dict[str, Any]:
    """`saved` is the checkpoint that the call resumes from."""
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
    data: Any = _checksum(source)
    if isinstance(source, Sharded):
        own = source.alone()
        rows = own.rows if isinstance(own, ArraySource) and source.has_rows else None
        by_rank = call.team.gather("describing its data", (rows, _checksum(own)))
        facts |= {f"the number of rows on rank {n}": each[0] for n, each in enumerate(by_rank)}
        data = [each[1] for each in by_rank]
    # Once it has trained, as in a notebook whose cell is run again, a callback may have moved it.
    if optimizer is not None and not keras.ops.convert_to_numpy(optimizer.iterations):
        rate = f"{float(keras.ops.convert_to_numpy(optimizer.learning_rate)):.5g}"
        facts[_FIRST_RATE] = rate
    elif saved and _FIRST_RATE in saved["identity"]["call"]:
        facts[_FIRST_RATE] = saved["identity"]["call"][_FIRST_RATE]
    is_random = any(map(is_seed, call.model.variables)) or any(
        "seed_generator" in variable.name
        for name, variable in training.step.extra_variables.items()
        if name.startswith("untracked")
    )
    # JAX draws for the global batch, however it is split.
    draws = "JAX"
    if plan.backend == "tensorflow":
        devices = f"{plan.replicas} device{'s' * (plan.replicas > 1)}"
        draws = f"TensorFlow with {devices} and XLA {'on' if plan.xla else 'off'}"
    if plan.micro_batch_size:
        draws += f" in micro-batches of {plan.micro_batch_size} rows"
    return {
        "seed": seed,
        "model": describe_model(call.model, "train"),
        "call": call.team.from_chief("describing the call", facts),
        "data": data,
        "draws": draws if is_random else None,
    }


def _checksum(source: Source) -> int | None:
    return fingerprint(source.table.arrays()) if isinstance(source, ArraySource) else None
