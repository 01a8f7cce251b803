"""The one place where a `Plan` is made. Everything here is a pure function."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tfdist.hardware.description import Hardware, is_cpu
from tfdist.planning.facts import Facts, Request
from tfdist.planning.gain import MOST_OF_THE_WORK, reason_for_one_gpu
from tfdist.planning.memory import Footprint, MemoryModel, usual_micro_batch
from tfdist.planning.plan import POOLED, Forecast, Plan, Topology
from tfdist.planning.reasons import Listing, Reason, Why
from tfdist.planning.sizing import Sizing, fit_to_memory
from tfdist.planning.spent import Spent
from tfdist.planning.strategy import choose_strategy, strategy_obstacle, with_strategy
from tfdist.planning.tuning import choose_xla


def decide(hardware: Hardware, facts: Facts, request: Request) -> Plan:
    """Choose the strategy, the micro-batches and XLA for one step.

    If nothing fits by the estimate, return the plan that comes nearest. Its `fits` is False only if
    the variables alone, whose size is exact, are too large.
    """
    first, sizing = first_topology(hardware, facts, request), _sized(hardware, facts, request)
    topology = sizing.topology if sizing else first
    if _suits_mesh(facts, request, topology) and not strategy_obstacle(hardware, "mesh"):
        assert facts.split
        reason = Why.XLA_SPLITS_MORE(facts.split.share)
        topology = with_strategy(topology, hardware, "mesh", reason)
    topology = _narrowed(hardware, facts, request, topology)
    micro_batch_size, micro_batch_reason = _micro_batch(facts, request, topology, sizing)
    xla, xla_reason = choose_xla(hardware, facts, request, topology, bool(micro_batch_size))

    is_split = (topology.replicas > 1 and not topology.on_mesh) or micro_batch_size
    analysis = facts.split if is_split and topology.backend == "tensorflow" else None
    reasons = [*_whole_batch_reasons(facts, topology), micro_batch_reason]
    if analysis and analysis.unproven:
        reasons.append(Why.RUNS_WHOLE(analysis.share, Listing(analysis.unproven)))
    if hardware.mesh_obstacle in ("no JAX", "no CUDA") and _suits_mesh(facts, request, first):
        reasons.append(Why.JAX_WOULD_SPLIT('"jax[cuda12]"' if hardware.reached == "GPU" else "jax"))
    if topology.bridged and facts.traits.host_layers:
        reasons.append(Why.ON_HOST(Listing(facts.traits.host_layers)))
    if sizing and facts.profile_obstacle:
        reasons.append(Why.NOT_ESTIMATED(facts.profile_obstacle))
    return Plan(
        **vars(topology),
        xla=xla,
        micro_batch_size=micro_batch_size,
        split_share=_split_share(facts, topology),
        unproven=analysis.unproven if analysis else (),
        step_reasons=tuple(filter(None, [*reasons, xla_reason])),
        fits=False if sizing and _state_is_too_large(sizing, hardware) else None,
    )


def with_forecast(plan: Plan, forecast: Forecast) -> Plan:
    """Return the plan with the forecast of `tfdist.plan` filled in."""
    return replace(plan, **vars(forecast))


def with_times(plan: Plan, spent: Spent, advice: str | None) -> Plan:
    """Return the plan with a finished call's timings and advice filled in."""
    return replace(plan, spent=spent, advice=advice)


def needs_profile(hardware: Hardware, facts: Facts, request: Request) -> bool:
    """Return whether `decide` needs the step's activations or arithmetic, which cost a trace."""
    if facts.footprint.profile or facts.profile_obstacle:
        return False
    topology = first_topology(hardware, facts, request)
    counts_work = topology.backend == "jax" and _may_take_one_gpu(hardware, request, topology)
    return counts_work or not _clearly_fits(hardware, facts)


def needs_split(hardware: Hardware, facts: Facts, request: Request) -> bool:
    """Return whether `decide` needs `Facts.split`, which costs an analysis of the step's graph."""
    if facts.split or facts.traits.eager:
        return False
    plan = decide(hardware, facts, request)
    return bool(plan.micro_batch_size) or (plan.replicas > 1 and not plan.on_mesh)


def first_topology(hardware: Hardware, facts: Facts, request: Request) -> Topology:
    """Return the topology that `decide` starts from, before it considers memory and work."""
    topology, traits = request.keep or choose_strategy(hardware, request.strategy), facts.traits
    if traits.eager and topology.on_mesh:
        return _for_eager_step(hardware, topology, traits.eager)
    # Gathering a split model only to score it could cost more memory than there is.
    if traits.split_by and facts.mode != "train" and request.leaves_choice:
        is_possible = topology.replicas > 1 and not strategy_obstacle(hardware, traits.split_by)
        if is_possible and traits.split_by in splits_allowed(facts, request):
            return with_strategy(topology, hardware, traits.split_by, Why.SPLIT_ALREADY())
    return topology


def splits_allowed(facts: Facts, request: Request) -> tuple[str, ...]:
    """Return the strategies by which `decide` may split the model, the preferred one first."""
    if not request.leaves_choice:
        return ()
    return ("pipeline",) if facts.xla_refused or facts.traits.eager else POOLED


def footprint_for(facts: Facts, request: Request) -> Footprint:
    """Return the step's footprint, with the limits on splitting that apply to this request."""
    whole_batches = bool(facts.batch_norm) and request.micro_batch_size is None
    return replace(facts.footprint, split=facts.split, whole_batches=whole_batches)


def _state_is_too_large(sizing: Sizing, hardware: Hardware) -> bool:
    return sizing.memory.weights + sizing.memory.optimizer > (hardware.device_memory or 0)


def _clearly_fits(hardware: Hardware, facts: Facts) -> bool:
    return hardware.device_memory is None or facts.high_memory_estimate <= hardware.device_memory


def _sized(hardware: Hardware, facts: Facts, request: Request) -> Sizing | None:
    """Return how the step fits in memory, or None if it is so small that any layout does."""
    if _clearly_fits(hardware, facts):
        return None
    footprint, topology = footprint_for(facts, request), first_topology(hardware, facts, request)
    return fit_to_memory(footprint, topology, hardware, facts.rows, splits_allowed(facts, request))


def _suits_mesh(facts: Facts, request: Request, topology: Topology) -> bool:
    """Return whether to use a mesh for a step that replicas would mostly run on the whole batch."""
    traits, split = facts.traits, facts.split
    if topology.strategy != "mirrored" or topology.on_mesh or not request.leaves_choice:
        return False
    if split is None or split.share >= MOST_OF_THE_WORK or request.micro_batch_size:
        return False
    # As on one device, the user chooses XLA on a GPU, and tfdist chooses it on a CPU.
    is_harmless = is_cpu(topology.devices[0]) and not (traits.checks_data or facts.half_precision)
    is_wanted = facts.footprint.jit_compile or is_harmless
    return is_wanted and not (traits.eager or traits.xla_obstacle or facts.xla_refused)


def _narrowed(hardware: Hardware, facts: Facts, request: Request, topology: Topology) -> Topology:
    """Fall back to one device if the step cannot use several, or would not gain from them."""
    if facts.traits.eager:
        return _for_eager_step(hardware, topology, facts.traits.eager)
    if not _may_take_one_gpu(hardware, request, topology):
        return topology
    reason = reason_for_one_gpu(hardware, facts, topology)
    if reason is None:
        return topology
    single = with_strategy(topology, hardware, "single", reason)
    needed = MemoryModel(facts.footprint, single).memory(facts.rows).total
    fits = _clearly_fits(hardware, facts) or needed <= (hardware.device_memory or 0)
    return single if fits else topology


def _may_take_one_gpu(hardware: Hardware, request: Request, topology: Topology) -> bool:
    # Logical CPU devices are there to rehearse on, however slow that is.
    on_gpus = topology.strategy in ("mirrored", "mesh") and hardware.reached == "GPU"
    return on_gpus and request.leaves_choice and request.micro_batch_size is None


def _for_eager_step(hardware: Hardware, topology: Topology, cause: Reason) -> Topology:
    if topology.strategy in ("single", "pipeline") or topology.ranks > 1:
        return topology
    return with_strategy(topology, hardware, "single", Why.NEEDS_ONE_DEVICE(cause))


def _whole_batch_reasons(facts: Facts, topology: Topology) -> Iterator[Reason]:
    if facts.traits.eager and topology.ranks > 1:
        yield Why.EACH_RANK_RUNS_ALL(facts.traits.eager)
    elif facts.traits.eager and topology.replicas > 1:
        yield Why.DEVICES_TAKE_TURNS(facts.traits.eager)


def _micro_batch(
    facts: Facts, request: Request, topology: Topology, sizing: Sizing | None
) -> tuple[int | None, Reason | None]:
    """Return the micro-batch size, or None for whole batches, and any reason to report."""
    rows = request.micro_batch_size or (sizing and sizing.micro_batch_size)
    rows, reason = rows or usual_micro_batch(topology, facts.rows), None
    if facts.ran_out_at:
        rows, reason = -(-facts.ran_out_at // 2), Why.RAN_OUT_OF_MEMORY()
    elif rows is None or rows >= topology.rows_a_device(facts.rows):
        return None, None
    if obstacle := _micro_batch_obstacle(facts, request, topology):
        return None, Why.WHOLE_BATCH(obstacle)
    return rows, reason


def _micro_batch_obstacle(facts: Facts, request: Request, topology: Topology) -> Reason | None:
    if facts.traits.eager:
        return facts.traits.eager
    if facts.batch_norm and request.micro_batch_size is None:
        return Why.BATCH_STATISTICS(facts.batch_norm)
    if topology.bridged and facts.traits.host_layers:
        return Why.ON_HOST(Listing(facts.traits.host_layers))
    # On TensorFlow, what is not proven runs on the whole batch, between the micro-batches.
    if topology.backend == "jax" and facts.split and facts.split.unproven:
        return Why.MIXES_ROWS(facts.split.unproven[0])
    return None


def _split_share(facts: Facts, topology: Topology) -> float | None:
    if topology.replicas == 1 or facts.traits.eager:
        return 0.0
    if topology.on_mesh:  # XLA partitions the whole step
        return 1.0
    return facts.split.share if facts.split else None
