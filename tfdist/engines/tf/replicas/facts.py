"""What the proof of a step's split tells the planner."""

from __future__ import annotations

from collections.abc import Iterator

from tfdist.engines.tf.programs import Specs, rows_of
from tfdist.engines.tf.replicas.lowering import Lowering, Target
from tfdist.engines.tf.replicas.schedule import rounds_of, sent_bytes
from tfdist.engines.tf.replicas.tracing import Trace, arrays_by_row
from tfdist.model.rows.choices import Need
from tfdist.model.rows.proof import Proof
from tfdist.model.rows.work import is_product, operations
from tfdist.planning.splitting import SplitFacts, Unproven

_LIKELY_TURNS = 32


def facts_of(trace: Trace, specs: Specs, replicas: int, step_name: str) -> SplitFacts:
    """Prove a trace's split and summarise it for the planner. `specs` describe a global batch."""
    rows = rows_of(specs)
    proof = trace.proof(specs, rows, arrays_by_row(specs, static=True))
    lowered = Lowering(proof, Target(replicas=replicas), trace.arguments)
    rounds = rounds_of(lowered.nodes, lowered.results, recomputes=False)
    work = list(_work(proof))
    total = sum(count for count, _ in work)
    gathered = [
        node.inputs[0].elements * replicas * node.inputs[0].dtype.size
        for each in rounds
        for node in each.exchanges
        if node.exchange == "concat" and node.inputs[0].is_rows
    ]
    unproven: dict[str, Unproven] = {}
    for op, cause in proof.unproven.items():
        owner = trace.owners.of(op.name) or f"the loss, a metric or the {step_name}"
        unproven.setdefault(owner, Unproven(owner, cause.source.type))
    return SplitFacts(
        work=total,
        share=sum(count for count, is_split in work if is_split) / total if total else 0.0,
        sent_bytes=sent_bytes(rounds),
        exchanges=len(rounds) - 1,
        gathered_row_bytes=sum(gathered) / rows,
        unproven=tuple(unproven.values()),
    )


def _work(proof: Proof, turns: int = 1) -> Iterator[tuple[int, bool]]:
    """Yield (estimated work, whether it is split) for each product and each op on the batch."""
    for op, choice in proof.choices.items():
        given, made = ([proof.facts[t] for t in tensors] for tensors in (op.inputs, op.outputs))
        limit = given[1].integers() if op.type == "While" else [1]
        for body in choice.bodies:
            yield from _work(body, turns * (limit[0] if limit and limit[0] > 0 else _LIKELY_TURNS))
        on_batch = any(size.batched for fact in [*given, *made] for size in fact.shape or ())
        is_measure = any(isinstance(wanted, Need) for wanted in choice.wanted)
        if not (op.bodies or is_measure) and (is_product(op) or on_batch):
            yield turns * operations(op, given, made), choice.lane is not None
