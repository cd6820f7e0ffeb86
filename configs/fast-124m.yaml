# GPT-2's layers as modern blocks, under Muon: 124M parameters, on 1.8B tokens. Give it data: data.train=...
# Not tuned, and never trained here. The batch, the steps, the schedule and the optimizer's settings are those of
# modded-nanogpt's records/track_3_optimization/train_gpt_simple.py at 04447b4, whose block is close to this one.
# The vocabulary is half of GPT-2's, since the head is untied. For GPT-2's tokenizer, set model.vocab_size=50257.
model:
  block: modern
  layers: 12
  heads: 12
  width: 768
  vocab_size: 25600
  embedding_std: 1.0
  rope_base: 1.0e+4
data:
  seq_len: 1024
train:
  steps: 3375
  batch_size: 512
  optimizer: muon
  schedule: wsd
  decay_share: 0.7
  warmup_steps: 0
  muon_learning_rate: 0.025
  muon_momentum: 0.95
  learning_rate: 0.003
  embedding_rate_ratio: 100
  beta1: 0.8
  beta2: 0.95
  eps: 1.0e-10
  weight_decay: 0.025
  eval_rows: 1024
