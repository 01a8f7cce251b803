"""The errors and warnings that tfdist raises."""

from __future__ import annotations

import difflib
import os
import sys
import warnings
from collections.abc import Iterable


class TfdistError(Exception):
    """Base of every tfdist error. The message names the cause and the fix."""


class InputError(TfdistError, ValueError):
    """A model, data or argument that cannot be used. A ValueError too, as Keras's are."""


class HardwareError(TfdistError, RuntimeError):
    """The requested backend, devices or strategy cannot run in this process."""


class TfdistWarning(UserWarning):
    """The run goes on, but something differs from what the user may expect."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TfdistWarning, stacklevel=level)


def did_you_mean(name: object, choices: Iterable[object]) -> str:
    """A sentence that suggests the nearest choice, with a leading space; "" if none is near."""
    by_folded_name = {str(choice).casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded_name, n=1, cutoff=0.5)
    return f' Did you mean "{by_folded_name[nearest[0]]}"?' if nearest else ""
