# The code of Bakhitov and Cha: half of each codeword's bits are 1, so 5 outputs for 10 classes.
model:
  codebook: constant_weight
