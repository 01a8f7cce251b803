"""Compiling each lowered program once, whichever models it comes from."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax

from tfdist.engines.workers import others_may_run

_KEPT_PROGRAMS = 64


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    executable: Any = None


def compile_once(lowered: Any, devices: Hashable, options: Mapping[str, Any], shares: bool) -> Any:
    """Compile a lowered program, or return the executable of an identical one if `shares`.

    The program must keep its unused arguments, or two different ones could look alike.
    """
    entry = _Entry()
    # A program's text shows neither its Python callbacks nor constants that JAX has taken out.
    shares = shares and not jax.config.values.get("jax_use_simplified_jaxpr_constants")
    if shares and "callback" not in (text := lowered.as_text()):
        digest = hashlib.sha256(text.encode()).digest()
        entry = _entry((digest, lowered.in_tree, lowered.out_tree, devices, *options.items()))
    with others_may_run(), entry.lock:
        entry.executable = entry.executable or lowered.compile(dict(options) or None)
    return entry.executable


@lru_cache(_KEPT_PROGRAMS)
def _entry(program: Hashable) -> _Entry:
    return _Entry()
