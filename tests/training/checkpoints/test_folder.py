"""The files: what is kept, what is refused, and what survives damage, kills and a full disk."""

import json
import resource
import shutil
import signal
import tracemalloc
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import tfdist
from tests.support import assert_same_weights, quick_mlp, regression
from tfdist.packing import pack
from tfdist.training.checkpoints.folder import Folder, StoredArray

X, Y = regression(37)


def fit(folder, epochs, model=None, **arguments):
    model = model or quick_mlp()
    arguments = {"x": X, "y": Y, "batch_size": 8, "verbose": 0, "strategy": "single", **arguments}
    tfdist.fit(model, epochs=epochs, checkpoint_dir=folder, **arguments)
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def three_epochs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, fit(folder, 3, seed=1)


@pytest.fixture
def saved(three_epochs, tmp_path):
    return Path(shutil.copytree(three_epochs[0], tmp_path / "saved"))


def test_the_newest_two_are_kept_and_the_users_files_are_not_touched(saved):
    theirs = ["checkpoint", "checkpoint-000001.keras", "checkpoint-1.tfdist", "notes.partial"]
    for name in theirs:
        (saved / name).write_text(name)
    (saved / "checkpoint-000004.tfdist.partial").write_text("left by a kill")
    fit(saved, 6)
    found = contents(saved)
    assert {name: found.pop(name).decode() for name in theirs} == {name: name for name in theirs}
    assert sorted(found) == ["checkpoint-000006.tfdist", "checkpoint-000007.tfdist"]


def test_a_damaged_newest_falls_back_to_the_one_before_which_is_then_kept(saved, three_epochs):
    newest = saved / "checkpoint-000003.tfdist"
    newest.write_bytes(newest.read_bytes()[:-30])
    with pytest.warns(
        tfdist.TfdistWarning, match=r"000003.tfdist is damaged.*from checkpoint-000002"
    ):
        assert_same_weights(fit(saved, 3), three_epochs[1], tolerance=0)
    assert sorted(contents(saved)) == ["checkpoint-000002.tfdist", "checkpoint-000004.tfdist"]


def test_no_changed_byte_is_ever_read_as_another_checkpoint(saved):
    (saved / "checkpoint-000002.tfdist").unlink()
    path, random = saved / "checkpoint-000003.tfdist", np.random.default_rng(0)

    def read():
        return pack(Folder(saved, "").read_newest(), bytes)

    whole, expected, refused = path.read_bytes(), read(), 0
    for position in random.integers(0, len(whole), 400):
        changed = bytearray(whole)
        changed[position] ^= 1 << random.integers(8)
        path.write_bytes(changed)
        try:
            assert read() == expected
        except tfdist.TfdistError as error:
            refused += "Every checkpoint" in str(error)
    assert refused > 300


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda: {"model": quick_mlp(outputs=2)},
            r"another model: the shape of weight 2 was \(8, 1",
        ),
        (lambda: {"model": quick_mlp(keras.layers.ReLU())}, "number of layers was 2, and is now 3"),
        (lambda: {"model": quick_mlp(loss="mae")}, "another model: the loss was mean_squared"),
        (lambda: {"model": quick_mlp(optimizer="adam")}, "the optimizer was SGD, and is now Adam"),
        (lambda: {"batch_size": 9}, "another call: batch_size was 8, and is now 9"),
        (lambda: {"seed": 5}, "another call: the seed"),
        (lambda: {"x": X[::-1]}, "other data: the training data has other .*resume_anyway=True"),
        (lambda: {"model": quick_mlp(outputs=2), "resume_anyway": True}, "shape of weight 2"),
        (lambda: {"model": quick_mlp(loss="mae"), "resume_anyway": "data"}, "the loss was"),
        (lambda: {"resume_anyway": "yes"}, "resume_anyway is 'yes'"),
        (lambda: {"epochs": 2}, "has reached epoch 3, but epochs is 2"),
    ],
)
def test_another_models_or_calls_checkpoint_is_refused_with_both_unharmed(saved, change, message):
    arguments, files = {"model": quick_mlp(), "epochs": 4, **change()}, contents(saved)
    before = arguments["model"].get_weights()
    with pytest.raises(tfdist.TfdistError, match=message):
        fit(saved, **arguments)
    np.testing.assert_equal(arguments["model"].get_weights(), before)
    assert contents(saved) == files


@pytest.mark.parametrize(
    ("anyway", "change"),
    [
        ("data", lambda: {"x": X[:30], "y": Y[:30]}),
        (True, lambda: {"model": quick_mlp(optimizer=keras.optimizers.Adam(0.02), loss="mae")}),
    ],
)
def test_resume_anyway_trains_the_saved_weights_as_the_call_says(
    saved, three_epochs, anyway, change
):
    with pytest.warns(tfdist.TfdistWarning, match="goes on, as resume_anyway asks"):
        resumed = fit(saved, 4, resume_anyway=anyway, seed=1, **change())
    arguments = {"model": quick_mlp(), **change()}
    arguments["model"].set_weights(three_epochs[1].get_weights())
    assert_same_weights(resumed, fit(None, 4, initial_epoch=3, seed=1, **arguments), tolerance=0)


def test_the_folder_is_locked_before_any_data_is_read(tmp_path):
    def batches():
        with pytest.raises(tfdist.TfdistError, match="Another run is saving"):
            fit(tmp_path, 1)
        yield X, Y

    fit(tmp_path, 1, x=batches(), y=None, batch_size=None)
    assert list(contents(tmp_path)) == ["checkpoint-000001.tfdist"]


def test_a_check_leaves_no_folder_behind(tmp_path):
    tfdist.check(quick_mlp(), X, Y, checkpoint_dir=tmp_path / "new", strategy="single")
    assert not (tmp_path / "new").exists()


def test_resuming_a_lazy_model_holds_one_variable_at_a_time_on_the_host(tmp_path, monkeypatch):
    def build():
        with tfdist.lazy():
            return quick_mlp(*(keras.layers.Dense(1024) for _ in range(9)))

    held, read = [], StoredArray.__array__

    def read_and_count(stored, *arguments, **options):
        array = read(stored, *arguments, **options)
        if array.nbytes > 1 << 20:
            # Arrays only: Python's own allocations depend on what ran before this test.
            arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
            # On a CPU, TensorFlow's copy becomes the variable itself if it happens to be aligned.
            ours = tracemalloc.Filter(False, "*/tensorflow/*")
            traces = tracemalloc.take_snapshot().filter_traces([arrays, ours]).traces
            held.append(sum(trace.size for trace in traces))
        return array

    first = fit(tmp_path, 1, build(), batch_size=40)
    monkeypatch.setattr(StoredArray, "__array__", read_and_count)
    tracemalloc.start()
    try:
        with pytest.warns(tfdist.TfdistWarning, match="nothing is trained"):
            resumed = fit(tmp_path, 1, build(), batch_size=40)
        shutil.rmtree(tmp_path)
        for ours, theirs in zip(resumed.weights, first.weights, strict=True):  # JAX reads them now
            np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    finally:
        tracemalloc.stop()
    assert len(held) >= 8  # there are eight variables of 4 MiB
    assert 4 << 20 <= max(held) < 9 << 20  # the one just read, and the one before it


def test_a_newer_format_is_refused_and_not_passed_over(saved):
    with zipfile.ZipFile(saved / "checkpoint-000004.tfdist", "w") as archive:
        archive.writestr("contents.json", json.dumps({"format_version": 99}))
    with pytest.raises(tfdist.TfdistError, match=r"format 99.*Upgrade tfdist"):
        fit(saved, 4)


def test_a_disk_that_takes_no_more_gives_a_clear_error_and_keeps_the_last_good_one(saved):
    files, limits = contents(saved), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    fill = lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # noqa: E731
    try:
        with pytest.raises(tfdist.TfdistError, match="too large; checkpoint-000003"):
            fit(saved, 4, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=fill)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(saved) == files


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """It was saved after the first step, by a model whose weights all began at 0.1."""

    def build():
        model = quick_mlp(optimizer="adam")
        model.set_weights([np.full(weight.shape, 0.1) for weight in model.weights])
        return model

    old = {"resume_from": Path(__file__).parent / "format_1"}
    with pytest.raises(tfdist.TfdistError, match="other data"):
        fit(tmp_path, 2, quick_mlp(optimizer="adam"), x=X[::-1], **old)
    with pytest.warns(tfdist.TfdistWarning, match="because the checkpoint is in format 1"):
        resumed = fit(tmp_path, 2, quick_mlp(optimizer="adam"), **old)
    assert_same_weights(resumed, fit(None, 2, build(), seed=3))
