"""Reading, tokenizing and batching leave a fresh interpreter as they found it, and print nothing."""

import os
import subprocess
import sys

SCRIPT = """
import codecs, csv, logging, multiprocessing, os, pathlib, random, signal, sys, warnings
import jax  # It sets environment variables of its own.
import tensorflow_datasets as tfds
from tensorflow_datasets.core import visibility
from tensorflow_datasets.core.utils import tqdm_utils


class Toy(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    code_path = pathlib.Path("toy.py").absolute()

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict({"text": tfds.features.Text()}))

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        return ((number, {"text": f"example {number}"}) for number in range(20))


def state():
    return {
        "csv": (csv.field_size_limit(), csv.list_dialects()),
        "limits": (sys.getrecursionlimit(), sys.get_int_max_str_digits()),
        "environment": dict(os.environ),
        "logging": (list(logging.root.handlers), logging.root.level, logging.getLogger("absl").level),
        "warnings": list(warnings.filters),
        "random": random.getstate(),
        "streams": (sys.stdout, sys.stderr),
        "signals": list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "tfds": (visibility.get_availables(), tqdm_utils._active),
        "codec error handlers": list(registered),
    }


registered = []
codecs.register_error = lambda name, handler: registered.append(name)
logging.root.handlers.clear()
csv.field_size_limit(10)
before = state()

from jaxntp import config, data

for sources, documents in [(("a.csv", "a.jsonl", "tfds:toy"), None), ((), map(str, range(20)))]:
    corpus = data.open_corpus(config.DataConfig(train=sources), vocab_size=300, documents=documents)
    batches = data.training_batches(data.training_rows(corpus.train, 8, "pack"), batch_size=2, seed=0)
    for step in range(3):
        batches(step)
changed = [name for name, value in state().items() if value != before[name]]
assert not changed, changed
"""


def test_the_callers_process_is_left_alone(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "a field past the limit that the caller set\n")
    (tmp_path / "a.jsonl").write_text('{"text": "one"}\n')
    environment = os.environ | {"TFDS_DATA_DIR": str(tmp_path / "tfds")}
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
