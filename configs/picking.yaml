# For occ compare: a network that overfits the bundled sample, to compare epoch selection metrics.
codebooks: [one_hot]
losses: [ce, mse, target_mse]
seeds: 5
model:
  channels: [8, 16]
data:
  distortion: 0
trainer:
  max_epochs: 20
