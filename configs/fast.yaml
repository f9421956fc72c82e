# The fastest config that reaches 99% accuracy on full MNIST: a small network and one epoch.
model:
  codebook: one_hot
  channels: [16, 32]
  head_depth: 1
  lr: 0.012
  label_smoothing: 0.1
data:
  source: mnist
  val_size: 2000
  distortion: 0
trainer:
  max_epochs: 1
