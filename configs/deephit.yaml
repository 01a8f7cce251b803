# DeepHit on a survival table. These values are the defaults; docs/command-line.md explains them.
#   tfdist fit --config configs/deephit.yaml --out runs/demo
#   tfdist fit --config configs/deephit.yaml --data my.csv --duration days --event died --out run
task: survival
seed: 0
strategy: auto
cpu_devices: null   # 2 rehearses a run on two devices, on any machine.
folds: null         # 5 scores every row by cross-validation, and then keeps a model of all rows.
bootstrap: null     # 200 adds an interval to each score.
times: []           # [365, 1825] adds AUC, calibration and decision curves at these times.

data:
  path: lifelines:gbsg2   # 686 breast cancer patients, from lifelines; or your own file.
  duration: duration
  event: event            # 0 for censored and 1, 2, ... for the cause; or yes and no; or names.
  start: null             # Columns of dates, in place of the duration.
  end: null
  entry: null             # For delayed entry, a column of the times when observation began.
  weights: null           # A column of weights for the rows.
  censored: []            # The events that mean censored, where that is unclear.
  causes: []              # Competing causes that have names: [relapse, death=dead+died]
  na: []                  # Codes for a missing feature: [999, Unknown, stage=9]
  id: null                # A column of subjects; a subject's rows stay together.
  subgroups: null         # A column to break the scores at `times` down by.
  drop: []                # Columns to leave out.
  split: null             # A column of train, val and test; null splits by the seed.
  categorical: []         # Columns of numbers to read as categories.
  decimal: null           # "." or ","; null takes it from the table.
  date_order: null        # dmy, mdy or ymd; null takes it from the table.
  sheet: null             # Of a workbook; null takes the one that has these columns.

model:
  members: 5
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
  patience: 10      # Stop after this many epochs with no better validation score; keep the best.
  monitor: loss     # Or concordance.
