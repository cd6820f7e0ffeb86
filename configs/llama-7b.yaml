# 6.7B parameters, in the shape of Llama 2 7B, for 32 accelerators or more. The settings are not tuned.
extends: llama-1b
model: {layers: 32, kv_heads: 32, width: 4096, mlp_width: 11008}
data: {seq_len: 4096}
train: {steps: 64000, learning_rate: 3.0e-4, warmup_steps: 2000, long_warmup: shorten}
mesh: {fsdp: 32}
