# For occ compare: the three codes of Bakhitov and Cha on all of MNIST, with the default settings.
codebooks: [one_hot, binary, constant_weight]
losses: [ce, mse]
activations: [softmax, sigmoid]
seeds: 5
data:
  source: mnist
