# The design of Li et al.'s Table 3 for a laptop: four lengths, three shares of the data and four sizes.
# It takes 4,096 short documents of any corpus. With none given, they are paragraphs of Python's standard library.
model: {layers: 2, heads: 2, width: 48, vocab_size: 512}
data: {seq_len: 64, eval_len: 64, packing: truncate, documents: paragraph, max_documents: 4096, test_share: 0.2}
train: {epochs: 6, batch_size: 32, learning_rate: 6.0e-3, eval_every: 64, eval_rows: 256, save_every: 0}
seeds: [0, 1, 2]
lengths: [8, 16, 32, 64]
runs:
  - {name: small-1, data.seq_len: 8}
  - {name: small-2, data.seq_len: 16}
  - {name: small-3, data.seq_len: 32}
  - {name: small-4}
  - {name: small-5, data.fraction: 0.5}
  - {name: small-6, data.fraction: 0.75}
  - {name: small-7, model: {layers: 1, heads: 2, width: 32}}
  - {name: small-8, model: {layers: 3, heads: 2, width: 64}}
  - {name: small-9, model: {layers: 4, heads: 3, width: 96}}
