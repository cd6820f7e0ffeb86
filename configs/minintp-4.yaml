# The 29M-parameter model of Li et al. (2025), Table 3, with the protocol of the authors' released training script.
# Give it their data: data.train=... data.test=... data.tokenizer=tokenizer.json (see docs/data.md).
model:
  block: llama
  layers: 8
  heads: 8
  width: 512
  vocab_size: 6400
data:
  seq_len: 512
  eval_len: 512
  packing: truncate
train:
  epochs: 2
  batch_size: 1024
  learning_rate: 5.0e-4
  warmup_steps: 20
  long_warmup: shorten
  final_rate_ratio: 0.01
  beta1: 0.8
  beta2: 0.999
  eps: 1.0e-8
  weight_decay: 3.0e-7
  clip_norm: 1.0
  eval_every: 100
  eval_rows: 1024
