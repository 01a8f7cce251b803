# A model of your own on a TensorFlow Datasets data set. docs/command-line.md lists every key.
#   tfdist fit --config configs/tfds.yaml --download --out runs/mnist
task: tfds
seed: 0
strategy: auto

data:
  name: mnist
  path: null        # The folder of a prepared data set, used in place of the name.
  inputs: image
  target: label
  train_split: "train[:90%]"
  validation_split: "train[90%:]"
  test_split: test

model:
  function: image_classifier:build   # Called as build(info, **arguments); returns a compiled model.
  folder: ../examples                # Where the module is, relative to this file.
  arguments:
    units: 128
    learning_rate: 0.001

training:
  epochs: 10
  batch_size: 128
  patience: 3
