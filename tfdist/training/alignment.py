"""Copying the chief's variable values to every rank. Only variables that differ are sent."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfdist.cluster.team import Team, first_difference
from tfdist.errors import JobError

_BYTES_AT_ONCE = 64 << 20


def broadcast_state(team: Team, variables: Mapping[str, Any]) -> None:
    if team.size == 1:
        return
    sums = {name: _checksum(variable) for name, variable in variables.items()}
    names = team.agree("comparing its weights", sums, _differing)
    for group in _groups([variables[name] for name in names]):
        data = team.broadcast(b"".join(value.tobytes() for _, value in group))
        offset = 0
        for variable, own in group if team.rank else ():
            variable.assign(np.frombuffer(data, own.dtype, own.size, offset).reshape(own.shape))
            offset += own.nbytes


def _checksum(variable: Any) -> tuple[int, int]:
    raw = np.ascontiguousarray(variable.numpy()).reshape(-1).view(np.uint8)
    return len(raw), zlib.crc32(raw.data)


def _differing(by_rank: list[dict[str, tuple[int, int]]]) -> list[str]:
    sizes = [{name: f"{size} bytes" for name, (size, _) in sums.items()} for sums in by_rank]
    if difference := first_difference(sizes):
        raise JobError(
            f"The ranks' models have come to differ: {difference}. A callback that builds or "
            "compiles the model must run on every rank."
        )
    return [name for name, own in by_rank[0].items() if any(each[name] != own for each in by_rank)]


def _groups(variables: list[Any]) -> Iterator[list[tuple[Any, np.ndarray]]]:
    group: list[tuple[Any, np.ndarray]] = []
    for variable in variables:
        group.append((variable, np.asarray(variable.numpy())))
        if variable is variables[-1] or sum(v.nbytes for _, v in group) >= _BYTES_AT_ONCE:
            yield group
            group = []
