# fast-124m with GPT-2's tokens, for llm.c's FineWeb shards. The goal is the community's: a stream_loss of 3.28.
#   jaxntp train fineweb-124m --data fineweb10B --out runs/fineweb
# The folder holds fineweb_val_000000.bin and at least 18 of fineweb_train_*.bin. See docs/data.md.
# It has not been run to its end, so whether it reaches 3.28 is not known.
# As in modded-nanogpt, the head is untied, which adds 39M parameters to GPT-2's 124M.
extends: fast-124m
model:
  vocab_size: 50257
data:
  tokenizer: openai-community/gpt2
  cross_documents: true
  stream_tokens: 10485760
