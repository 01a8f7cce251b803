"""Machines that are known by name: those in machines.yaml, and those in the user's own file."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields
from itertools import combinations
from pathlib import Path
from typing import Any

from tfdist.errors import InputError, did_you_mean
from tfdist.hardware.description import Hardware
from tfdist.hardware.memory import USABLE_SHARE, parse_bytes
from tfdist.yaml_file import read_yaml

OWN_MACHINES = "TFDIST_MACHINES"
HERE = "here"
_BUILT_IN = Path(__file__).with_name("machines.yaml")
_EXAMPLE = "the catalogue in docs/planning.md"
_COUNTED = re.compile(r"(?:([1-9]\d{0,3}) *x *)?(.+)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Device:
    """A device's peak specifications. machines.yaml explains the fields."""

    kind: str
    memory: int
    tflops_float32: float
    tflops_float16: float | None = None
    tflops_bfloat16: float | None = None
    memory_gb_per_s: float
    link_gb_per_s: float | None = None
    watts: float | None = None
    # With both, XLA can compile for an NVIDIA GPU that is not there.
    compute_capability: float | None = None
    multiprocessors: int | None = None

    def tflops(self, dtype: str) -> float:
        halves = {"float16": self.tflops_float16, "bfloat16": self.tflops_bfloat16}
        return halves.get(dtype) or self.tflops_float32


@dataclass(frozen=True)
class Machine:
    name: str
    device: Device
    count: int

    def hardware(self, backend: str) -> Hardware:
        """Return the `Hardware` that this machine would report, with JAX beside TensorFlow."""
        kind = self.device.kind
        names = tuple(f"{kind}:{index}" for index in range(self.count))
        return Hardware(
            backend=backend,
            accelerators=() if names == ("CPU:0",) else names,
            device_memory=int(self.device.memory * USABLE_SHARE),
        )


@dataclass(frozen=True)
class Catalogue:
    devices: dict[str, Device]
    machines: dict[str, Machine]

    def find(self, name: str) -> Machine:
        """Return the machine with this name, or for a count and a device such as "4xV100"."""
        machine = _ignoring_case(self.machines, name) or _counted(name, name, self.devices)
        if machine is None:
            raise InputError(
                f'There is no machine "{name}".{did_you_mean(name, self.machines)} Use one of '
                f'{", ".join(self.machines)}; or a count and a device, as in "2xT4", of '
                f"{', '.join(self.devices)}; or add yours to a file that {OWN_MACHINES} names."
            )
        return machine

    def device_called(self, product: str) -> Device | None:
        """Return the device that best matches a driver's name, such as "NVIDIA A100-SXM4-80GB"."""
        words = _words(product)
        # An entry may write "RTX 4090" as one word.
        phrases = {"".join(words[i:j]) for i, j in combinations(range(len(words) + 1), 2)}
        matches = [name for name in self.devices if phrases.issuperset(_words(name))]
        return self.devices[max(matches, key=len)] if matches else None


def load_catalogue() -> Catalogue:
    """Load the built-in machines and then the user's, which replace those of the same name."""
    devices: dict[str, Device] = {}
    written: dict[str, tuple[Path, Any]] = {}
    own = os.environ.get(OWN_MACHINES)
    for path in [_BUILT_IN, *([Path(own).expanduser()] if own else [])]:
        content = _keys(read_yaml(path, "catalogue", _EXAMPLE), str(path), ("devices", "machines"))
        for name, figures in _keys(content.get("devices"), f'{path}: "devices"').items():
            devices[name] = _device(figures, f'{path}: device "{name}"')
        for name, parts in _keys(content.get("machines"), f'{path}: "machines"').items():
            written[name] = path, parts
    machines = {}
    for name, (path, parts) in written.items():
        if name.casefold() == HERE:
            raise InputError(f'{path}: "{HERE}" stands for this machine. Use another name.')
        if (machine := _counted(name, str(parts), devices)) is None:
            raise InputError(
                f'{path}: machine "{name}" is {parts!r}. Write a count and a device, as in "2xT4". '
                f"The devices are: {', '.join(devices)}."
            )
        machines[name] = machine
    return Catalogue(devices, machines)


def _words(name: str) -> list[str]:
    return re.split(r"[\s_-]+", name.casefold())


def _counted(name: str, parts: str, devices: dict[str, Device]) -> Machine | None:
    match = _COUNTED.fullmatch(parts.strip())
    device = match and _ignoring_case(devices, match[2])
    return Machine(name, device, int(match[1] or 1)) if match and device else None


def _ignoring_case(by_name: dict[str, Any], name: str) -> Any:
    return {key.casefold(): value for key, value in by_name.items()}.get(name.strip().casefold())


def _keys(given: Any, where: str, known: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(given, dict | None):
        raise InputError(f"{where} must hold keys with values; got {given!r}. See {_EXAMPLE}.")
    for key in given or () if known else ():
        if key not in known:
            raise InputError(
                f'{where} has the unknown key "{key}".{did_you_mean(key, known)} '
                f"The keys here are: {', '.join(known)}."
            )
    return {str(key): value for key, value in (given or {}).items()}


def _device(given: Any, where: str) -> Device:
    given, figures = _keys(given, where, [field.name for field in fields(Device)]), {}
    for field in fields(Device):
        value = given.get(field.name)
        if isinstance(value, dict):
            value = _keys(value, f'{where}: "{field.name}"', ("value", "source")).get("value")
        if value is not None or field.default is MISSING:
            figures[field.name] = _figure(field.name, value, where)
    return Device(**figures)


def _figure(name: str, value: Any, where: str) -> Any:
    figure: Any
    if name == "kind":
        kind = str(value).upper()
        figure, expected = kind in ("CPU", "GPU", "TPU") and kind, "CPU, GPU or TPU"
    elif name == "memory":
        has_unit = isinstance(value, str) and not value.strip().isdigit()
        figure, expected = has_unit and parse_bytes(value), "a size with its unit, as in 16 GiB"
    elif name == "multiprocessors":
        figure, expected = type(value) is int and 0 < value < 2**16 and value, "a count, as in 40"
    elif name == "compute_capability":
        is_version = type(value) in (int, float) and 1 <= value < 30 and round(value, 1) == value
        figure, expected = is_version and value, "a number such as 7.5"
    else:
        is_number = type(value) in (int, float) and 0 < value < math.inf
        figure, expected = is_number and value, "a number above 0"
    if not figure:
        got = "nothing" if value is None else repr(value)
        raise InputError(f'{where}: "{name}" must be {expected}; got {got}.')
    return figure
