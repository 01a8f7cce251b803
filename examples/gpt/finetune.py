"""Fine-tune a pretrained GPT-2 on a text file, with its weights split over the devices."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import tfdist

if TYPE_CHECKING:
    import keras


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few. Pass at least 1.")
    return int(text)


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, default=Path(__file__).with_name("sample.txt"), help="a text a line")
    add("--preset", default="hf://distilbert/distilgpt2", help="a GPT-2 that KerasHub can load")
    add("--out", type=Path, help="a folder for the result, which --preset can name later")
    add("--backend", choices=["jax", "tensorflow"], default="jax", help="of Keras")
    add("--cpu-devices", type=count, help="rehearse on so many logical CPU devices")
    add("--strategy", default="sharded", help="of tfdist.fit")
    add("--epochs", type=count, default=2, help="passes over the text")
    add("--batch-size", type=count, default=8, help="rows a step, over all devices")
    add("--max-length", type=count, default=256, help="tokens a row")
    add("--learning-rate", type=float, default=5e-5, help="of AdamW")
    add("--dropout", type=float, default=0.0, help="0 makes the device count irrelevant")
    add("--in-order", action="store_true", help="shortest texts first, with no shuffling")
    add("--recompute", action="store_true", help="keep fewer activations")
    options = parser.parse_args(argv)
    if options.recompute and options.dropout:
        parser.error("A recomputed block cannot update its seeds. Drop --dropout or --recompute.")
    return options


def read_texts(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not (texts := [line for line in lines if line.strip()]):
        raise ValueError(f"{path} has no text. Pass a file with one text on each line.")
    return texts


def make_empty_folder(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    if any(path.iterdir()):
        raise ValueError(f"{path} is not empty. Name a new folder for --out.")


def finetune(options: argparse.Namespace) -> tuple[keras.Model, keras.callbacks.History]:
    texts = read_texts(options.text)
    tfdist.setup(cpu_devices=options.cpu_devices, backend=options.backend)
    # These import Keras, which has to come after `setup`.
    from batches import TextBatches
    from keras_hub.tokenizers import GPT2Tokenizer
    from model import pretrained

    saves = options.out is not None and tfdist.is_chief()
    if saves:  # before the training, which a bad folder would waste
        make_empty_folder(options.out)
    tokenizer = GPT2Tokenizer.from_preset(options.preset)
    with tfdist.lazy():  # The weights wait on the host until each device takes its part.
        model = pretrained(
            options.preset, options.learning_rate, options.dropout, options.recompute
        )
    max_length = min(options.max_length, model.backbone.max_sequence_length)
    batches = TextBatches(texts, tokenizer, options.batch_size, max_length)

    shuffle, strategy = not options.in_order, options.strategy
    history = tfdist.fit(model, batches, epochs=options.epochs, shuffle=shuffle, strategy=strategy)
    if saves:
        model.backbone.save_to_preset(str(options.out))
        tokenizer.save_to_preset(str(options.out))
    return model, history


def main(argv: list[str] | None = None) -> None:
    try:
        finetune(parse(argv))
    except (tfdist.TfdistError, OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
