# A model whose Lipschitz constant from embeddings to logits is proved to be under 100, on the default corpus.
# The best of seven trials on a validation split, at the default run's width; docs/results.md has the results.
model:
  block: lipschitz
  layers: 1  # a second one did not lower the loss at this constant
  head_dim: 32
  rope_base: 100
constraints:
  lipschitz: 99
train:
  optimizer: muon
  schedule: wsd
  warmup_steps: 5
  long_warmup: shorten
  muon_learning_rate: 0.03
  muon_momentum: 0.9
  learning_rate: 0.02
  embedding_rate_ratio: 5
  weight_decay: 0
