# DeepHit on a survival table. These values are the defaults; docs/command-line.md explains them.
#   tfdist fit --config configs/deephit.yaml --out runs/demo
#   tfdist fit --config configs/deephit.yaml --data my.csv --duration days --event died --out run
task: survival
seed: 0
strategy: auto
cpu_devices: null   # 2 rehearses a run on two devices, on any machine.

data:
  path: lifelines:gbsg2   # 686 breast cancer patients, from lifelines; or a CSV or TSV file.
  duration: duration
  event: event            # 0 for censored; 1, 2, ... for the cause.
  split: null             # A column of train, val and test; null splits by the seed.
  categorical: []         # Columns of numbers to read as categories.
  decimal: null           # "." or ","; null takes it from the table.

model:
  max_bins: 48
  shared_units: [64]
  head_units: [32]
  dropout: 0.3
  time_basis: 16

loss:               # alpha * likelihood + (1 - alpha) * ranking
  alpha: 0.5
  sigma: 0.3        # Smaller favours concordance over calibration.

optimizer:          # AdamW
  learning_rate: 0.005
  weight_decay: 0.3

training:
  epochs: 100
  batch_size: 128
  patience: 10      # Stop after this many epochs with no better validation loss; keep the best.
