# The default run's size, corpus and steps, with the modern block and Muon. `python -m benchmarks.recipes` found these
# settings on a validation split of the default corpus; docs/results.md has the results.
model:
  block: modern
  mlp_width: 184  # so that the layers have no more weights than the default run's
  rope_base: 1000
  embedding_std: 1.0
  init_variance: 1.0
train:
  optimizer: muon
  schedule: wsd
  warmup_steps: 5
  long_warmup: shorten
  muon_learning_rate: 0.048
  muon_momentum: 0.8
  learning_rate: 0.0094
  embedding_rate_ratio: 8
  beta1: 0.8
  weight_decay: 0.12
