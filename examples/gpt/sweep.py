"""Sweep the learning rate of a small GPT at several widths, with and without muP."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from absl import app, flags

import tfdist

_TEXT = flags.DEFINE_string("text", None, "A text file. Default: Python's own help topics.")
_WIDTHS = flags.DEFINE_multi_integer("width", [16, 64, 256], "A multiple of 16. May be repeated.")
_STEPS = flags.DEFINE_integer("steps", 200, "Of each run.", lower_bound=1)
_BACKEND = flags.DEFINE_enum("backend", None, ["tensorflow", "jax"], "Keras's backend.")
RATES = [2.0**power for power in range(-10, -2)]
LENGTH, BATCH_SIZE, HELD_OUT_ROWS = 32, 16, 256


def windows(text: bytes, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of bytes from random places in the text, and the byte after each byte."""
    starts = np.random.default_rng(0).integers(len(text) - LENGTH, size=(rows, 1))
    tokens = np.frombuffer(text, np.uint8).astype("int32")[starts + np.arange(LENGTH + 1)]
    return tokens[:, :-1], tokens[:, 1:]


def losses(text: bytes, width: int, rates: Sequence[float], steps: int, mup: bool) -> list[float]:
    """Return each rate's loss on the text's last tenth. The runs share one compilation."""
    import keras
    import mup as gpt

    runs, cut = [], len(text) * 9 // 10
    for rate in rates:
        keras.utils.set_random_seed(0)
        runs.append({"model": gpt.build(width, rate, LENGTH, mup=mup)})
    x, y = windows(text[:cut], steps * BATCH_SIZE)
    held_out = windows(text[cut:], HELD_OUT_ROWS)
    histories = tfdist.fit_many(
        runs, x=x, y=y, batch_size=BATCH_SIZE, validation_data=held_out, shuffle=False, verbose=0
    )
    return [history.history["val_loss"][-1] for history in histories]


def activation_size(text: bytes, width: int, mup: bool) -> float:
    """Return the root mean square of the last block's output after five steps at rate 0.01."""
    import keras
    import mup as gpt

    keras.utils.set_random_seed(0)
    model, (x, y) = gpt.build(width, 0.01, LENGTH, mup=mup), windows(text, 5 * BATCH_SIZE)
    tfdist.fit(model, x, y, BATCH_SIZE, shuffle=False, verbose=0, strategy="single")
    hidden = keras.Model(model.input, model.get_layer("last_block").output)(x)
    return float(np.sqrt(np.mean(np.square(hidden))))


def main(_: list[str]) -> None:
    if any(width < 16 or width % 16 for width in _WIDTHS.value):
        raise app.UsageError("Each --width must be a multiple of 16.")
    if _TEXT.value and not Path(_TEXT.value).is_file():
        raise app.UsageError(f"There is no file {_TEXT.value}.")
    text = Path(_TEXT.value).read_bytes() if _TEXT.value else "".join(topics.values()).encode()
    if len(text) < 20 * LENGTH:
        raise app.UsageError(f"The text needs at least {20 * LENGTH} bytes.")
    tfdist.setup(backend=_BACKEND.value)
    show = print if tfdist.is_chief() else lambda *_, **__: None
    show(f"{'':8} width  activations  best rate  loss at", *(f"{rate:7.2g}" for rate in RATES))
    for name, mup in (("muP", True), ("standard", False)):
        for width in _WIDTHS.value:
            found = losses(text, width, RATES, _STEPS.value, mup)
            best, size = RATES[np.nanargmin(found)], activation_size(text, width, mup)
            row = f"{name:8} {width:5}  {size:11.1f}  {best:9.2g}         "
            show(row, *(f"{loss:7.3f}" for loss in found), flush=True)


if __name__ == "__main__":
    app.run(main)
