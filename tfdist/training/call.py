"""What fit, evaluate and predict each begin with."""

from __future__ import annotations

from typing import Any

import keras

from tfdist.data.source import Reading, Source
from tfdist.engines import create_engine
from tfdist.errors import act_on
from tfdist.hardware.detect import detect_hardware
from tfdist.model.calls import Mode
from tfdist.planning.machine_checks import check_machine
from tfdist.training import arguments
from tfdist.training.callbacks import flatten_callbacks
from tfdist.training.runner import Runner


class Call:
    """A checked model, its callbacks, and the engine that was chosen for it."""

    def __init__(
        self,
        model: keras.Model,
        function: str,
        strategy: Any,
        callbacks: Any,
        verbose: int | str,
        micro_batch_size: int | str,
    ) -> None:
        arguments.check_model(model, function)
        arguments.check_choice("verbose", verbose, "auto", 0, 1, 2)
        arguments.refuse_unreleased(micro_batch_size=micro_batch_size != "auto")
        self.model, self.verbose = model, verbose
        self.callbacks = flatten_callbacks(callbacks)
        hardware = detect_hardware(keras.backend.backend())
        act_on(check_machine(hardware, strategy))
        self.engine = create_engine(model, hardware, strategy)

    def runner(self, mode: Mode, source: Source, reading: Reading) -> Runner:
        steps = arguments.capped("steps", reading.steps, keras.config.max_steps_per_epoch())
        return Runner(self.model, self.engine, mode, source, steps, self.callbacks, reading.prefix)
