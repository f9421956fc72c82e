# The most accurate hyperparameters tried for 5 outputs on MNIST, selected on the validation split.
model:
  codebook: constant_weight
  channels: [32, 64, 128]
  convs_per_stage: 2
  head_width: 256
  head_depth: 1
  label_smoothing: 0.1
data:
  source: mnist
  distortion: 0.15
  elastic: 0.1
trainer:
  max_epochs: 20
