# Russell's circumplex: four emotions on two outputs, valence and arousal.
# The table is SYNTHETIC, from scripts/make_circumplex_table.py. It has no real measurements.
model:
  codebook: circumplex/codebook.csv
  activation: sigmoid
  hidden: [32]
  head_depth: 0
data:
  source: circumplex/synthetic_emotions.csv
  label: emotion
  id: id
  batch_size: 32
trainer:
  max_epochs: 20
