"""Dividing a source's batches into epochs, as Keras does."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import keras

from tfdist.cluster.team import Team
from tfdist.data.arrays import ArrayBytes, ArraySource, dense_bytes
from tfdist.data.batch import Batch, Block, Wants
from tfdist.data.blocks import Pass, Place, ResidentPass, StackedPass, StreamedPass, StreamOptions
from tfdist.data.bookmark import Bookmark, replay
from tfdist.data.limits import Limit, check_limits, check_stack
from tfdist.data.rank_pass import RankPass
from tfdist.data.rank_sources import RankSource, ReadByAll
from tfdist.data.resident import pad, padded_rows
from tfdist.data.source import Source
from tfdist.errors import warn

# Arrays up to this size stay on the device; larger ones stream, to leave memory for the model.
RESIDENT_BYTES = 1 << 30
# Padding copies the table at every call, so only a small one is padded.
_PADDED_BYTES = 16 << 20


@dataclass(frozen=True)
class FeedSpec:
    """A step's requirements for the blocks that it is fed."""

    place: Place
    # The most batches in one block.
    most: int = sys.maxsize
    may_reside: bool = True
    # Places a device-resident table; None uses `place`.
    place_table: Callable[[Batch], Batch] | None = None
    pads_table: bool = False
    reads_ahead: bool = True
    array_bytes: ArrayBytes = dense_bytes
    limits: Sequence[Limit] = ()
    wants: Wants = "whole"


@dataclass(frozen=True)
class CallbackPoints:
    """The points at which a user's callbacks run, and so may change the data."""

    before_first_batch: bool = False
    between_epochs: bool = False
    between_executions: bool = False


class Feed:
    """The supplier of each epoch's blocks: one pass, or the next `steps` batches of a pass.

    As in Keras, `steps` is rounded up to whole executions of `steps_per_execution` batches. No
    batch is read before the callbacks that may change it have run.
    """

    def __init__(
        self,
        source: Source,
        steps: int | None,
        consumer: FeedSpec,
        *,
        steps_per_execution: int = 1,
        changes: CallbackPoints | None = None,
        prefix: str = "",
        team: Team | None = None,
        gives_up: Callable[[], bool] = lambda: False,
    ) -> None:
        self._source, self._consumer, self._prefix = source, consumer, prefix
        self._steps_asked, self._execution = steps, steps_per_execution
        self._steps = steps and math.ceil(steps / steps_per_execution) * steps_per_execution
        self._changes, self._team, self._gives_up = (
            changes or CallbackPoints(),
            team or Team(),
            gives_up,
        )
        whole = isinstance(source, ArraySource)
        known = source.table if isinstance(source, ArraySource) else source.example
        check_limits(known, consumer.limits, prefix, whole)
        if self._changes.before_first_batch:
            source.drop_read_ahead()
        # Keras on TensorFlow trains on a copy of the arrays. On JAX it reads the arrays themselves.
        may_change = whole and self._changes != CallbackPoints()
        self._follows = may_change and keras.backend.backend() != "tensorflow"
        self._to_freeze = may_change and not self._follows
        self._table: Batch | None = None
        # The current pass: the epoch that began it, its batches, and the `Pass` that delivers them.
        self._pass_epoch: int | None = None
        self._batches: Iterator[Batch] | None = None
        self._pass: Pass | None = None
        self._taken_from_pass = 0
        self._mark = Bookmark()
        self._resumes_epoch = False
        # Whether a new pass came up empty, as that of a used-up generator does.
        self.exhausted = False

    def begin(self) -> None:
        """Copy small arrays if Keras would. Call it at the point where Keras opens the data."""
        if self._to_freeze and (arrays := self._small_arrays()):
            arrays.freeze()
        self._to_freeze = False

    def set_consumer(self, consumer: FeedSpec) -> None:
        """Switch to a new consumer for the blocks that have not been read yet."""
        self._consumer, self._table, self._pass = consumer, None, None

    def rewind(self) -> None:
        self._pass_epoch = self._batches = self._pass = None

    def epoch(self, epoch: int) -> Generator[Block, None, None]:
        """Begin an epoch now, and return its blocks."""
        mark = self._mark
        if not self._resumes_epoch:
            self._source.on_epoch_begin()
            mark.epochs.append((epoch, self._pass_epoch is None, 0))
        mark.epoch_ended = self._resumes_epoch = False
        if self._pass_epoch is None:
            self._pass_epoch, self._taken_from_pass = epoch, 0
            if not isinstance(self._source, ArraySource):
                self._batches = mark.begin_pass(self._source, epoch)
            elif self._follows and (arrays := self._small_arrays()):
                arrays.reread()
                self._table = None
        return self._blocks(epoch)

    def expects(self, done: int) -> bool:
        """Return False if the epoch is known to end after `done` batches."""
        left_in_pass = (self._source.batches or math.inf) - self._taken_from_pass
        return done < min(self._steps or math.inf, left_in_pass)

    def _blocks(self, epoch: int) -> Generator[Block, None, None]:
        mark = self._mark
        _, fresh, taken = mark.epochs[-1]
        while taken != self._steps:
            count, before = self._steps and self._steps - taken, taken
            if self._changes.between_executions:
                count = self._execution - taken % self._execution
            self._pass = self._pass or self._open(self._taken_from_pass + taken)
            for block in self._pass.take(count):
                taken += block.stop - block.start
                yield block
            if taken - before != count:
                break
        mark.epochs[-1], mark.epoch_ended = (epoch, fresh, taken), True
        self._taken_from_pass += taken
        self.exhausted = self._taken_from_pass == 0
        if taken < (self._steps_asked or 1):
            self._warn_ran_out(taken)
        if taken != self._steps or self._taken_from_pass == self._source.batches:
            self.rewind()
        self._source.on_epoch_end()

    def bookmark(self, done: int) -> Bookmark:
        """Return the read position, given that `done` batches of the current epoch were used."""
        epochs = list(self._mark.epochs)
        if not self._mark.epoch_ended:
            epochs[-1] = (*epochs[-1][:2], done)
        return replace(self._mark, epochs=epochs, pass_ended=self._pass_epoch is None)

    def resume(self, mark: Bookmark) -> None:
        self._mark, self._resumes_epoch = mark, not mark.epoch_ended
        source, latest = self._source, mark.latest_pass
        rest = None if isinstance(source, ArraySource) else replay(source, mark, self._team)
        if not mark.pass_ended:
            position = sum(taken for _, _, taken in latest)
            self._taken_from_pass = position - (0 if mark.epoch_ended else latest[-1][2])
            self._pass_epoch, self._batches, self._pass = latest[0][0], rest, None

    def _small_arrays(self) -> ArraySource | None:
        source = self._source
        return (
            source if isinstance(source, ArraySource) and source.fits_in(RESIDENT_BYTES) else None
        )

    def _open(self, position: int) -> Pass:
        """Open the rest of the current pass, starting at batch `position`."""
        source, epoch, place = self._source, self._pass_epoch, self._consumer.place
        assert epoch is not None
        if not isinstance(source, ArraySource):
            assert self._batches is not None
            return self._stream(self._batches)
        if (
            self._table is None
            and self._may_reside()
            and source.fits_in(RESIDENT_BYTES, self._consumer.array_bytes)
        ):
            pads = self._consumer.pads_table and source.fits_in(_PADDED_BYTES)
            rows = padded_rows(source.rows) if pads else source.rows
            table = source.cast_table().map(partial(pad, rows=rows))
            self._table = (self._consumer.place_table or place)(table)
        if self._table is not None:
            return ResidentPass(source, self._table, epoch, place, position)
        return self._stream(source.read(epoch, position))

    def _may_reside(self) -> bool:
        """Return whether the table may stay on the device.

        A table that tracks the user's arrays is sent once a pass, so no callback may run mid-pass.
        """
        short_epochs = (self._steps or math.inf) < (self._source.batches or 0)
        cut = short_epochs or self._changes.between_executions
        return self._consumer.may_reside and self._consumer.most > 1 and not (self._follows and cut)

    def _stream(self, batches: Iterator[Batch]) -> Pass:
        source, consumer, prefix = self._source, self._consumer, self._prefix
        # Arrays cannot block, so a thread would be of use only to read them ahead.
        threaded = not (isinstance(source, ArraySource) and self._changes.between_executions)
        delivery = StreamOptions(
            consumer.place, consumer.most, self._gives_up, threaded and consumer.reads_ahead
        )
        # A checkpoint's bookmark and the ranks' comparisons must each see every batch.
        unwatched = self._mark.samples is None and self._team.size == 1
        if source.stack_size > 1 and consumer.most > 1 and unwatched:
            check = partial(check_stack, limits=consumer.limits, prefix=prefix)
            return StackedPass(batches, delivery, source, check)
        check = partial(check_limits, limits=consumer.limits, prefix=prefix, whole=False)
        if self._team.size == 1:
            return StreamedPass(map(check, batches), delivery)
        if not isinstance(source, RankSource):
            source = ReadByAll(source, self._team, prefix)
        return RankPass(map(check, batches), delivery, source, consumer.wants)

    def _warn_ran_out(self, taken: int) -> None:
        if self.exhausted:
            warn(
                "Your input ran out of data and cannot be read again, so the epochs or "
                "validations that remain are left out. A generator is read only once: make it "
                "endless and pass the number of steps, or use a keras.utils.PyDataset."
            )
        else:
            warn(
                f"Your input ran out of data after {taken} of {self._steps_asked} steps, which "
                "cuts this epoch short. Ask for fewer steps, or repeat the data: "
                "`dataset.repeat()`."
            )
