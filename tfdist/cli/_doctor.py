"""Show the hardware, the builds, what is wrong with them, and what tfdist would choose."""

from __future__ import annotations

import platform
from collections import Counter
from dataclasses import asdict
from typing import Any

from absl import flags

import tfdist
from tfdist.cluster.joining import joined_hardware
from tfdist.errors import Finding, InputError, TfdistError, findings_of
from tfdist.hardware.backend import BACKENDS, loaded_backend
from tfdist.hardware.detect import describe_machine
from tfdist.planning.report import Report
from tfdist.planning.strategy import choose_strategy

USAGE = "tfdist doctor [--verify] [flags]"
# The part of a plan that needs no model.
_CHOICE = ("strategy", "backend", "replicas", "devices", "reason")


def define_flags(values: flags.FlagValues) -> None:
    verify = "Train four models on every strategy that runs here, beside Keras on one device."
    flags.DEFINE_bool("verify", False, verify, flag_values=values)
    only = "With --verify, only these strategies, as in mirrored,mesh."
    flags.DEFINE_list("strategies", None, only, flag_values=values)
    backend = "tensorflow or jax. Default: the one that tfdist.setup() would load."
    flags.DEFINE_enum("backend", None, BACKENDS, backend, flag_values=values)
    cpu_devices = "Rehearse on this many logical CPU devices."
    flags.DEFINE_integer("cpu_devices", None, cpu_devices, lower_bound=1, flag_values=values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    if values.strategies is not None and not values.verify:
        raise InputError("--strategies names what --verify tries. Pass --verify too.")
    hardware = describe_machine()
    findings: list[Finding] = []
    plan = verified = None
    try:
        tfdist.setup(values.cpu_devices, values.backend)
        hardware = joined_hardware(str(loaded_backend()))
        findings += tfdist.check().findings
        if Report(tuple(findings)).ok:
            plan = choose_strategy(hardware, "auto")
        if plan and values.verify:
            from tfdist.cli._verify import verify

            verified, problems = verify(hardware, values.strategies)
            findings += problems
        if plan and hardware.backend == "tensorflow":
            from tfdist.engines.tf.bridge.trial import check_bridge

            # Last, because it starts JAX, after which a mesh could not join the ranks.
            findings += [each for each in check_bridge(hardware) if each not in findings]
    except TfdistError as error:
        findings += findings_of(error)
    machine = asdict(hardware)
    builds = dict(machine.pop("builds")["versions"])
    return {
        "ok": Report(tuple(findings)).ok,
        "tfdist": tfdist.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "hardware": machine,
        "builds": builds,
        "findings": list(map(asdict, findings)),
        "plan": plan and {key: getattr(plan, key) for key in _CHOICE},
        "verify": verified,
    }


def describe(result: dict[str, Any]) -> str:
    hardware, plan, verified = result["hardware"], result["plan"], result["verify"]
    gpus = Counter(map(_gpu, hardware["gpus"]))
    launcher = hardware["launcher"]
    rows = {
        "tfdist": f"{result['tfdist']}, Python {result['python']}, {result['system']}",
        "Notebook": hardware["notebook"],
        "Launcher": launcher and f"{launcher}, {hardware['processes']} processes",
        "CPUs": hardware["cpus"],
        "GPUs": "; ".join(f"{count} x {gpu}" for gpu, count in gpus.items()),
        "TPU": hardware["tpu"] and _tpu(hardware["tpu"]),
        "Builds": ", ".join(f"{name} {version}" for name, version in result["builds"].items()),
        "Backend": hardware["backend"] and _backend(hardware),
        "Choice": plan and f"{plan['strategy']} on {', '.join(plan['devices'])}: {plan['reason']}",
    }
    report = Report(tuple(Finding(**finding) for finding in result["findings"]))
    machine = "\n".join(f"{name:10}{text or 'none'}" for name, text in rows.items())
    return "\n\n".join([machine, *([_table(verified)] if verified else []), str(report)])


def _table(verified: dict[str, Any]) -> str:
    """Return the runs of `--verify` in Markdown, which a bug report shows as a table."""
    rows = [("Strategy", "Model", "Gap", "Rows a second", "Keras's", "Speed", "Result")]
    for run in verified["runs"]:
        ours, stock = run["rows_per_second"], run["keras_rows_per_second"]
        figures = ("", "", f"{stock:,.0f}", "")
        if ours:
            figures = f"{run['distance']:.1e}", f"{ours:,.0f}", figures[2], f"{ours / stock:.2f}x"
        rows.append((run["strategy"], run["model"], *figures, run["result"]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [map(str.ljust, row, widths) for row in rows]
    head, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    legend = (
        f"The gap is to Keras on one device after {verified['steps']} steps of "
        f"{verified['batch_size']} rows; {verified['bound']:.0e} is allowed."
    )
    return "\n".join([legend, "", head, f"|{'|'.join('-' * (w + 2) for w in widths)}|", *body])


def _gpu(gpu: dict[str, Any]) -> str:
    if not gpu["has_driver"]:
        return f"{gpu['name']}, no driver"
    memory, capability = gpu["memory_bytes"], gpu["compute_capability"]
    facts = [
        gpu["name"],
        memory and f"{memory / 2**30:.0f} GiB",
        capability and "compute capability {}.{}".format(*capability),
        gpu["link"],
    ]
    return ", ".join(filter(None, facts))


def _tpu(tpu: dict[str, Any]) -> str:
    holder = tpu["holder"]
    held = f", held by process {holder['pid']} ({holder['name']})" if holder else ""
    return f"{tpu['generation'] or 'unknown generation'}, {tpu['chips']} chips{held}"


def _backend(hardware: dict[str, Any]) -> str:
    reached = ", ".join(hardware["accelerators"]) or "only the CPU"
    linked = "is" if hardware["xla_linked"] else "is not"
    return f"{hardware['backend']}; reaches {reached}; XLA {linked} linked for one device"
