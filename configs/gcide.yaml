# One pass over the GNU Collaborative International Dictionary of English (Debian's dict-gcide), a paragraph a document.
# The corpus is large beside the model, which suits `jaxntp certify` (see docs/results.md).
model: {layers: 2, heads: 4, width: 64, vocab_size: 1024}
data: {train: /usr/share/dictd/gcide.dict.dz, documents: paragraph, skip_bad: true}
train: {epochs: 1, eval_every: 1000, save_every: 2000}
