# The standard output layer: one output per class.
model:
  codebook: one_hot
