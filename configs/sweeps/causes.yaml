# One cause of the gap at a time: every run takes the same steps, and differs from `base` in one thing.
# It takes up to 8,192 short documents of any corpus. With none given, they are paragraphs of Python's standard library.
model: {layers: 2, heads: 2, width: 48, vocab_size: 512}
data: {seq_len: 64, packing: truncate, documents: paragraph, max_documents: 8192, fraction: 0.25, test_share: 0.2}
train: {steps: 800, batch_size: 32, learning_rate: 6.0e-3, eval_every: 100, eval_rows: 256, save_every: 0}
seeds: [0, 1, 2]
runs:
  - {name: base}
  - {name: N-512, data.fraction: 0.0625}
  - {name: N-1024, data.fraction: 0.125}
  - {name: N-4096, data.fraction: 0.5}
  - {name: N-8192, data.fraction: 1.0}
  - {name: B-2, constraints.frobenius: 2}
  - {name: B-4, constraints.frobenius: 4}
  - {name: B-8, constraints.frobenius: 8}
  - {name: C-2, constraints.max_logit: 2}
  - {name: C-5, constraints.max_logit: 5}
  - {name: spectral-0.5, constraints.spectral: 0.5}
  - {name: spectral-1, constraints.spectral: 1}
  - {name: spectral-2, constraints.spectral: 2}
  - {name: narrow, model.width: 24}
  - {name: wide, model.width: 96}
