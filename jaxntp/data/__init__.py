"""From text to batches: readers, tokenizers, the token store, splits and rows. docs/data.md is the manual."""

from jaxntp.data.batches import training_batches
from jaxntp.data.corpus import TOKENS_FOLDER, Corpus, absolute_sources, open_corpus
from jaxntp.data.dataset_splits import token_shards, with_own_splits
from jaxntp.data.mixing import Mixture
from jaxntp.data.near_copies import have_near_copies
from jaxntp.data.rows import Rows, scoring_rows, stream_rows, training_rows
from jaxntp.data.run_corpus import documents_to_score, reopen_corpus, trained_documents, trained_on, trained_on_files
from jaxntp.data.statistics import describe_documents, describe_packings, unigram_loss
from jaxntp.data.store.format import Documents, Store
from jaxntp.data.store.preparing import open_store, prepare, prepared_store
from jaxntp.data.store.shares import join_shares, prepare_share
from jaxntp.data.tokenizers.kinds import SPACE, ByteTokenizer, HuggingFaceTokenizer, Tokenizer
from jaxntp.data.tokenizers.loading import TOKENIZER_FILES, holds_tokenizer, load_tokenizer
from jaxntp.data.tokenizers.training import LARGEST_VOCABULARY
from jaxntp.data.validation import Validation

__all__ = [
    "LARGEST_VOCABULARY",
    "SPACE",
    "TOKENIZER_FILES",
    "TOKENS_FOLDER",
    "ByteTokenizer",
    "Corpus",
    "Documents",
    "HuggingFaceTokenizer",
    "Mixture",
    "Rows",
    "Store",
    "Tokenizer",
    "Validation",
    "absolute_sources",
    "describe_documents",
    "describe_packings",
    "documents_to_score",
    "have_near_copies",
    "holds_tokenizer",
    "join_shares",
    "load_tokenizer",
    "open_corpus",
    "open_store",
    "prepare",
    "prepare_share",
    "prepared_store",
    "reopen_corpus",
    "scoring_rows",
    "stream_rows",
    "token_shards",
    "trained_documents",
    "trained_on",
    "trained_on_files",
    "training_batches",
    "training_rows",
    "unigram_loss",
    "with_own_splits",
]
