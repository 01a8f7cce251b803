"""The oracle is stock `model.fit` on one device."""

import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import finetune
import pytest

ROUNDING = 1e-5
SAMPLE = finetune.parse([]).text


def against_keras(backend, folder, *arguments):
    """Four steps on four devices, with batches of 5 x 16 and 3 x 32 tokens, padded unevenly."""
    text = folder / "text.txt"
    text.write_text("\n".join([*finetune.read_texts(SAMPLE)[:7], "Fog."]), encoding="utf-8")
    command = [sys.executable, Path(__file__).with_name("against_keras.py"), *arguments]
    command += ["--backend", backend, "--cpu-devices", "4", "--text", text, "--batch-size", "5"]
    result = subprocess.run(
        [*command, "--out", folder / "out"],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"KERAS_BACKEND": backend},
    )
    assert result.returncode == 0 and "TfdistWarning" not in result.stderr, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["shapes"] == [[5, 16], [3, 32]]
    assert found["devices"] == 4
    assert found["loss"][1] < found["loss"][0]
    assert found["loss_difference"] <= ROUNDING and found["weight_difference"] <= ROUNDING
    assert found["saved_difference"] == 0
    return found


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_distilgpt2_sharded_learns_what_one_device_does(backend, tmp_path):
    found = against_keras(backend, tmp_path, "--recompute")
    assert (found["strategy"], found["parameters"]) == ("sharded", 81_912_576)
    assert found["fullest_share"] <= 1.15 / 4
    assert found["loss"][0] < 6, "random weights would give log(50257) = 10.8"


def test_a_small_gpt_in_a_pipeline_learns_what_one_device_does(tmp_path):
    from keras_hub.tokenizers import GPT2Tokenizer
    from model import build

    preset = str(tmp_path / "preset")
    build(num_layers=2, hidden_dim=32, num_heads=2).backbone.save_to_preset(preset)
    GPT2Tokenizer.from_preset(finetune.parse([]).preset).save_to_preset(preset)
    found = against_keras("tensorflow", tmp_path, "--preset", preset, "--strategy", "pipeline")
    assert found["strategy"] == "pipeline"


class Letters:
    start_token_id = end_token_id = 1

    def __call__(self, text):
        return list(text.encode())


@pytest.mark.parametrize("max_length", [1, 5, 16, 40])
def test_each_token_is_predicted_once_from_the_one_before_it(max_length):
    from batches import TextBatches

    texts = finetune.read_texts(SAMPLE)
    batches, pairs = TextBatches(texts, Letters(), 4, max_length), []
    for x, y, weight in map(batches.__getitem__, range(len(batches))):
        assert y.shape[1] <= max_length and (x["padding_mask"] == weight).all()
        pairs += zip(x["token_ids"][weight == 1], y[weight == 1], strict=True)
    rows = [[1, *text.encode(), 1] for text in texts]
    assert sorted(pairs) == sorted(pair for row in rows for pair in pairwise(row))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "missing"], "No such file"),
        (["--text", "blank"], "blank has no text"),
        (["--text", "latin"], "latin is not UTF-8"),
        (["--out", "."], "is not empty"),
        (["--out", "blank"], "File exists"),
        (["--batch-size", "0"], "Pass at least 1"),
        (["--recompute", "--dropout", "0.1"], "Drop --dropout or --recompute"),
    ],
)
def test_a_bad_argument_is_explained_before_training(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("blank").write_text("\n \n")
    Path("latin").write_bytes("café".encode("latin-1"))
    with pytest.raises(SystemExit) as stop:
        finetune.main(arguments)
    assert message in f"{stop.value} {capsys.readouterr().err}"
    assert sorted(os.listdir()) == ["blank", "latin"]
