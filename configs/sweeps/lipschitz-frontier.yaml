# What a small proved Lipschitz constant costs in test loss, with and without attention by distance.
extends: lipschitz-tiny
train: {save_every: 0}
runs:
  - {name: by distance}
  - {name: content alone, model.position_logits: false}
grid:
  constraints.lipschitz: [10, 30, 99, 1000, 100000]
