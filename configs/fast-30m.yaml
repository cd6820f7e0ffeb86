# miniNTP-4's shape as modern blocks, under Muon: 31M parameters, on 20 tokens for each. Give it data: data.train=...
# Not tuned, and never trained to its end here. The optimizer is fast-124m's, with the head's rate raised as the width
# falls and the embedding's kept.
extends: fast-124m
model: {layers: 8, heads: 8, width: 512, mlp_width: 1280, vocab_size: 6400}
data: {seq_len: 512}
train: {steps: 4700, batch_size: 256, learning_rate: 0.0045, embedding_rate_ratio: 67}
