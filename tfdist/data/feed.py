"""Which batches make up each epoch."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from functools import partial

from tfdist.data.arrays import ArraySource
from tfdist.data.batch import Batch, Block
from tfdist.data.blocks import Pass, Place, ResidentPass, StreamedPass
from tfdist.data.limits import Limit, check_limits
from tfdist.data.source import Source
from tfdist.errors import warn

# Arrays up to this size stay on the device; larger ones stream, and leave it to the model.
RESIDENT_BYTES = 1 << 30


class Feed:
    """Keras's epochs: one pass each or, given `steps`, that many batches of a pass that goes on.

    With `one_by_one`, every block is a single batch.
    """

    def __init__(
        self,
        source: Source,
        steps: int | None,
        place: Place,
        *,
        one_by_one: bool = False,
        may_reside: bool = True,
        limits: Sequence[Limit] = (),
        prefix: str = "",
    ) -> None:
        self._source, self._steps, self._place = source, steps, place
        self._one_by_one, self._may_reside = one_by_one, may_reside and not one_by_one
        self._check = partial(check_limits, limits=limits, prefix=prefix, whole=False)
        if isinstance(source, ArraySource):
            self._check(source.table, whole=True)
        else:
            self._check(source.example)
        self._table: Batch | None = None
        self._pass: Pass | None = None
        self._taken_from_pass = 0
        # Whether a new pass came up empty, as that of a used-up generator does.
        self.exhausted = False

    def rewind(self) -> None:
        self._pass = None

    def epoch(self, epoch: int) -> Generator[Block, None, None]:
        self._source.on_epoch_begin()
        if self._pass is None:
            self._pass, self._taken_from_pass = self._start_pass(epoch), 0
        taken = 0
        for block in self._pass.take(self._steps):
            taken += block.stop - block.start
            yield block
        self._taken_from_pass += taken
        self.exhausted = self._taken_from_pass == 0
        ran_out = taken < (self._steps or 1)
        if ran_out:
            self._warn_ran_out(taken)
        if ran_out or self._steps is None or self._taken_from_pass == self._source.batches:
            self.rewind()
        self._source.on_epoch_end()

    def _start_pass(self, epoch: int) -> Pass:
        source = self._source
        if self._may_reside and isinstance(source, ArraySource):
            if self._table is None and source.fits_in(RESIDENT_BYTES):
                self._table = self._place(source.cast_table())
            if self._table is not None:
                return ResidentPass(source, self._table, epoch, self._place)
        batches = map(self._check, source.read(epoch))
        return StreamedPass(batches, self._place, stack=not self._one_by_one)

    def _warn_ran_out(self, taken: int) -> None:
        if self.exhausted:
            warn(
                "Your input ran out of data and cannot be read again, so the epochs or "
                "validations that remain are left out. A generator is read only once: make it "
                "endless and pass the number of steps, or use a keras.utils.PyDataset."
            )
        else:
            warn(
                f"Your input ran out of data after {taken} of {self._steps} steps, which cuts "
                "this epoch short. Ask for fewer steps, or repeat the data: `dataset.repeat()`."
            )
