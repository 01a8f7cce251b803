"""KerasHub's tasks, with their preprocessors, train as under their own `fit`."""

import keras
import keras_hub
import numpy as np
import pytest

import tfdist

TEXTS = ["What a fine film.", "Dull, and far too long.", "I loved it!", "Never again."]
LABELS = np.array([1, 0, 1, 0])


def text_classifier():
    task = keras_hub.models.TextClassifier.from_preset(
        "hf://distilbert/distilbert-base-uncased", num_classes=2, dropout=0
    )
    task.preprocessor.sequence_length = 12
    task.backbone.enable_lora(2, ["query", "value"])
    for layer in task._flatten_layers():
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    return task


def image_classifier():
    backbone = keras_hub.models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64],
        stackwise_num_blocks=[1],
        stackwise_num_strides=[1],
        block_type="basic_block",
    )
    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    return keras_hub.models.ResNetImageClassifier(backbone, 2, preprocessor=preprocessor)


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
@pytest.mark.parametrize(
    ("build", "x"),
    [
        (text_classifier, TEXTS),
        (image_classifier, np.random.default_rng(0).integers(0, 256, (4, 12, 10, 3), "uint8")),
    ],
    ids=["text with LoRA", "images"],
)
def test_a_task_prepares_raw_input_as_its_own_fit_does(build, x):
    task = build()
    start = task.get_weights()

    def train(fit):
        task.set_weights(start)
        task.compile(optimizer=keras.optimizers.SGD(0.05))
        history = fit(task, x, LABELS, batch_size=2, validation_data=(x, LABELS), verbose=0)
        return history, [weight.numpy() for weight in task.trainable_weights]

    expected, stock = train(type(task).fit)
    found, ours = train(tfdist.fit)
    assert found.plan.backend == keras.backend.backend()
    for name, values in expected.history.items():
        assert found.history[name] == pytest.approx(values, abs=1e-5)
    for mine, theirs in zip(ours, stock, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)
    assert any((now != then).any() for now, then in zip(task.get_weights(), start, strict=True))
    logits = tfdist.predict(task, x, verbose=0)
    loss = keras.losses.sparse_categorical_crossentropy(LABELS, logits, from_logits=True)
    assert float(keras.ops.mean(loss)) == pytest.approx(found.history["val_loss"][0], abs=1e-5)
