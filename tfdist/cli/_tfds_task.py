"""Train a user's own model on a TensorFlow Datasets data set."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import Any

import tfdist
from tfdist.cli import _training, _user_code
from tfdist.cli._config import TfdsConfig, TfdsData
from tfdist.errors import InputError, did_you_mean

SHUFFLE_ROWS = 10_000


def train(config: TfdsConfig, checkpoints: Path) -> _training.Trained:
    data = config.data
    build_model, builder, keys = _prepare(config)
    batch_size = config.training.batch_size

    train_rows = _rows(builder, data.train_split, keys).shuffle(SHUFFLE_ROWS, seed=config.seed)
    test = _rows(builder, data.test_split, keys).batch(batch_size)
    validation = None
    if data.validation_split:
        validation = _rows(builder, data.validation_split, keys).batch(batch_size)
    model = build_model()
    facts = _training.fit(
        config,
        checkpoints,
        model,
        train_rows.batch(batch_size),
        validation_data=validation,
        shuffle=False,
    )
    scores = tfdist.evaluate(model, test, verbose=0, return_dict=True, strategy=config.strategy)
    scalars = {
        name: _json_number(score)
        for name, score in scores.items()
        if not getattr(score, "shape", ())
    }
    return _training.Trained(model, metrics={"test": scalars, **facts}, manifest={})


def untrained(config: TfdsConfig, backend: str | None) -> tuple[Any, Any, int]:
    """Return the model, a batch of its training data, and the number of training rows."""
    build_model, builder, keys = _prepare(config, backend)
    from tfdist.data.batch import Batch

    split = config.data.train_split
    batches = _rows(builder, split, keys).batch(config.training.batch_size)
    if (first := next(batches.as_numpy_iterator(), None)) is None:
        raise InputError(f'The split "{split}" has no rows. Check data.train_split.')
    return build_model(), Batch.unpack(first), builder.info.splits[split].num_examples


def _prepare(config: TfdsConfig, backend: str | None = None) -> tuple[Any, Any, tuple[Any, Any]]:
    """Return a function that builds the model, the TFDS builder, and the (inputs, target) keys.

    The model is not built yet, so that the splits can be checked first.
    """
    data, spec = config.data, config.model
    if spec.function is None:
        raise InputError('The config needs model.function, written "module:function".')
    if data.path is None and data.name is None:
        raise InputError("The config needs data.name, or data.path for a prepared TFDS folder.")
    _training.start(config, backend)
    function = _user_code.import_function(spec.function, spec.folder, "model.function")
    builder = _open(data)
    keys = _inputs_and_target(data, builder.info)
    build = partial(_user_code.build_model, function, spec.function, builder.info, **spec.arguments)
    return build, builder, keys


def _json_number(score: Any) -> float | None:
    return float(score) if math.isfinite(score) else None


def _open(data: TfdsData) -> Any:
    import tensorflow_datasets as tfds

    # TFDS otherwise asks Google Cloud Storage about a data set even when it is on disk, which
    # stalls without a network. It has no public switch for this.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    if data.path is not None:
        if not Path(data.path, "dataset_info.json").is_file():
            raise InputError(
                f"{data.path} has no dataset_info.json. Pass the folder of one version of a "
                "prepared TFDS data set, such as ~/tensorflow_datasets/mnist/3.0.1."
            )
        return tfds.builder_from_directory(data.path)
    try:
        builder = tfds.builder(data.name, try_gcs=False)
    except (tfds.core.registered.DatasetNotFoundError, ValueError, TypeError):
        nearest = did_you_mean(data.name, tfds.list_builders(with_community_datasets=False))
        raise InputError(f'TFDS has no data set "{data.name}".{nearest} Check data.name.') from None
    if not builder.is_prepared():
        if not data.download:
            raise InputError(
                f'"{data.name}" is not prepared in {builder.data_dir}. Pass --download, '
                "or --data with the folder of a prepared data set."
            )
        try:
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False)
            )
        except Exception as error:  # Each data set runs its own code, with its own errors.
            raise InputError(f'TFDS could not prepare "{data.name}": {error}') from error
    return builder


def _inputs_and_target(data: TfdsData, info: Any) -> tuple[Any, Any]:
    available = list(info.features)
    for name in (data.inputs, data.target):
        if name is not None and name not in available:
            raise InputError(
                f'"{info.name}" has no feature "{name}".{did_you_mean(name, available)} '
                f"Its features are: {', '.join(available)}."
            )
    usual = info.supervised_keys or (None, None)
    inputs, target = data.inputs or usual[0], data.target or usual[1]
    if inputs is None or target is None:
        raise InputError(
            f'"{info.name}" does not say which feature is the target. Set data.inputs and '
            f"data.target in the config. Its features are: {', '.join(available)}."
        )
    return inputs, target


def _rows(builder: Any, split: str, keys: tuple[Any, Any]) -> Any:
    import keras

    try:
        examples = builder.as_dataset(split=split)
    except (AssertionError, KeyError, ValueError) as error:
        raise InputError(
            f'Cannot read the split "{split}" of "{builder.name}", whose splits are '
            f"{', '.join(builder.info.splits)}: {error}"
        ) from None
    return examples.map(lambda example: keras.tree.map_structure(example.__getitem__, keys))
