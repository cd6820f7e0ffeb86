"""Each notebook runs from top to bottom in a copy of the checkout, on the jaxntp that its first cell installs."""

import os
import shutil
import sysconfig
import venv
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "colab").glob("*.ipynb"))
CLAIMS = {
    "1": "summary['test_loss'] < summary['unigram_loss'] - 1",
    "2": "[h['train'][-1] > 0.99 for h in histories.values()] == [True, True] and "
    "np.diff([h['distance']['second']['kernel'][-1] for h in histories.values()]) > 0",
    "3": "all(layer['log_lower'] < layer['log_sound'] < layer['log_layer_factor'] for layer in layers) and "
    "audit.leak == (0, 1)",
    "4": "(answers == labelings).all() and shattered == [3, 6, 9, 12, 15]",
}
"""What each one's text says of its results."""


def test_the_four_notebooks_begin_with_one_install_cell_and_hold_no_output():
    books = [nbformat.read(file, as_version=4) for file in NOTEBOOKS]
    assert len(books) == 4 and len({book.cells[0].source for book in books}) == 1
    assert not any(cell.get("outputs") for book in books for cell in book.cells)


@pytest.mark.slow
@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_a_notebook_runs_draws_and_finds_what_it_says(file, tmp_path):
    checkout, runtime = tmp_path / "checkout", tmp_path / "runtime"
    for folder in ("jaxntp", "configs"):
        shutil.copytree(ROOT / folder, checkout / folder)
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    (checkout / "colab").mkdir()
    # A runtime of its own to install into, which borrows this one's libraries.
    venv.create(runtime, symlinks=True)
    (next(runtime.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    kernel = AsyncKernelManager()
    kernel.kernel_spec.argv[0] = str(runtime / "bin/python")
    environment = {key: value for key, value in os.environ.items() if key not in ("MPLBACKEND", "XLA_FLAGS")}

    book = nbformat.read(file, as_version=4)
    checks = f"import jaxntp\nassert jaxntp.__file__.startswith({str(runtime)!r})\nassert {CLAIMS[file.name[0]]}"
    book.cells.append(nbformat.v4.new_code_cell(checks))
    NotebookClient(book, kernel, timeout=900).execute(cwd=checkout / "colab", env=environment, cleanup_kc=True)
    nbformat.write(book, tmp_path / file.name)
    assert any("image/png" in output.get("data", {}) for cell in book.cells for output in cell.get("outputs", ()))
