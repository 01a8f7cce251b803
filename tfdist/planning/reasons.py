"""The grounds for a plan's choices, as values that become words only when they are printed."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, unique


@unique
class Why(Enum):
    """A kind of reason, whose value is its wording. `Why.FOUND("2 GPUs")` makes a `Reason`."""

    # Which strategy runs.
    FOUND = "found {}"
    ASKED_FOR = 'strategy="{}" was asked for'
    LAUNCHED = "{} started {} processes"
    ONE_OF_MANY = "it is one of many runs"
    STRATEGY_PASSED = "a {} was passed"
    IN_SCOPE = "the model is in the scope of a {}"
    TOO_LARGE_FOR_ONE = "and the model does not fit on one device"
    SPLIT_ALREADY = "and the model is split already"
    NEEDS_ONE_DEVICE = "but {}"
    TOO_LITTLE_WORK = (
        "but a step of {:.2g} GFLOP is too small to gain from them (a larger batch_size may be "
        'large enough; strategy="mirrored" uses them regardless)'
    )
    TOO_LITTLE_SPLIT = (
        "but only {:.0%} of the step's work is proven to split (to use them all, move {} into "
        "the loss, or make it work on each row alone)"
    )
    XLA_SPLITS_MORE = "and replicas would split only {:.0%} of the work, so XLA splits the step"

    # How much of the step is split.
    RUNS_WHOLE = "{:.0%} of the work is split, and these run on the whole batch: {}"
    EACH_RANK_RUNS_ALL = "{}, so each rank runs the whole batch"
    JAX_WOULD_SPLIT = "after `pip install {}`, XLA would split that work too, on a mesh"
    ON_HOST = "the host runs {} on each batch"
    DEVICES_TAKE_TURNS = "{}, so the devices take turns"

    # How many rows a device works on at once.
    NOT_ESTIMATED = "activations are not estimated, because {}"
    RAN_OUT_OF_MEMORY = "more rows at once ran out of memory"
    WHOLE_BATCH = "no micro-batches, because {}"
    BATCH_STATISTICS = 'BatchNormalization "{}" needs the whole batch for its statistics'
    MIXES_ROWS = "{} may make one row depend on other rows"

    # What the model or its step is like.
    RUNS_EAGERLY = "the model runs eagerly"
    OWN_STEP = "the model has its own {}_step"
    UNTRACEABLE = "its step cannot be traced on shapes alone ({})"
    UNSUPPORTED_LAYER = '"{}" has supports_jit=False'
    CALLS_PYTHON = "the step calls Python"
    HANDLES_TEXT = "the step handles text"
    RAGGED_OR_SPARSE = "the step has ragged or sparse tensors"
    TF_RANDOM = "it would ignore the seeds of tf.random"
    CHECKS_NUMERICS = "it would skip tf.debugging.check_numerics"

    # Whether XLA runs.
    NO_XLA = "no XLA because {}"
    XLA_NOT_LINKED = "this build of TensorFlow does not link XLA"
    XLA_REFUSED = "XLA failed to compile the step"
    XLA_ON_TPU = "a TPU always uses XLA"
    XLA_ON_MESH = "a mesh always uses XLA"
    JAX_COMPILES = "JAX compiles the step"
    XLA_CANNOT_SPAN = "one XLA program cannot span devices"
    JIT_COMPILE_ON = "the model has jit_compile on"
    JIT_COMPILE_OFF = "the model has jit_compile off"
    XLA_ONLY_IN_TRAINING = "on a CPU, XLA repays its compilation only in training"
    XLA_SLOWS_CONVOLUTIONS = "XLA slows convolutions on a CPU"
    XLA_LOSES_EXTREMES = "on a CPU, XLA can lose the gradient of a max or a min"
    XLA_SKIPS_CHECKS = "XLA would skip the step's checks of ids, labels or assertions"
    XLA_ROUNDS_OTHERWISE = "on a CPU, XLA rounds half precision unlike Keras"
    XLA_SLOWS_SPLIT = "XLA slows a step that is split on a CPU"
    TOO_FEW_STEPS = "so few steps would not repay XLA's compilation"
    XLA_PAYS = "XLA speeds up this kind of model on a CPU"

    def __call__(self, *details: Hashable) -> Reason:
        return Reason(self, details)


@dataclass(frozen=True)
class Reason:
    kind: Why
    details: tuple[Hashable, ...] = ()

    def __str__(self) -> str:
        return self.kind.value.format(*self.details)


@dataclass(frozen=True)
class Listing:
    """Items that print as a list, cut short so that a plan's headline stays readable."""

    items: tuple[Hashable, ...]
    most: int = 4

    @property
    def left_out(self) -> int:
        return max(0, len(self.items) - self.most)

    def __str__(self) -> str:
        shown = ", ".join(map(str, self.items[: self.most]))
        return f"{shown} and {self.left_out} more" if self.left_out else shown
