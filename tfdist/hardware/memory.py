"""How much memory a device may use. Totals, never what is free, so that every run plans alike."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tfdist.errors import InputError

OVERRIDE = "TFDIST_DEVICE_MEMORY"
# The rest of an accelerator's memory goes to its driver, its libraries and the compiled program.
USABLE_SHARE = 0.9

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(text: str) -> int | None:
    """Return the bytes in a size such as "200MB" or "16 GiB", or None if it is not one."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return round(float(number) * (1024 if binary else 1000) ** power) or None


def show_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def overridden_memory() -> int | None:
    if not (text := os.environ.get(OVERRIDE, "").strip()):
        return None
    if (size := parse_bytes(text)) is None:
        raise InputError(f'{OVERRIDE} is "{text}". Unset it, or set a size such as 200MB or 16GiB.')
    return size


def host_memory(root: Path) -> int | None:
    """Return the host's RAM in bytes, or a container's limit if that is less."""
    sizes = list(_container_limits(root))
    with suppress(AttributeError, OSError, ValueError):  # Windows has no sysconf
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(sizes, default=None)


def _container_limits(root: Path) -> Iterator[int]:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # "max" stands for no limit
            yield int((root / "sys/fs/cgroup" / name).read_bytes())
