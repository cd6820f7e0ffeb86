# 1.1B parameters, in TinyLlama's shape: a starting point for 8 accelerators or more. The settings are not tuned.
# Give it data, data.train=..., and check it against the hardware first: jaxntp plan llama-1b --target v5e-64
model:
  block: llama
  layers: 22
  heads: 32
  kv_heads: 4
  width: 2048
  mlp_width: 5632
  vocab_size: 32000
  tie_embeddings: false
  rope_base: 1.0e+4
  remat: true
data:
  seq_len: 2048
train:
  steps: 20000
  batch_size: 512
  learning_rate: 4.0e-4
  warmup_steps: 1000
  long_warmup: shorten
  final_rate_ratio: 0.1
  beta2: 0.95
  eval_every: 500
  eval_rows: 512
mesh:
  fsdp: 8
