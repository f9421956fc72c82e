# The minimum output count: each codeword is the class index in base 2, so 4 outputs for 10 classes.
model:
  codebook: binary
