import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STACK = ["cli", "api", "study", "certificates", "preflight", "analysis", "training", "scoring", "hardware", "runs"]
STACK += ["model", "kernels"]
LEAVES = ["data", "norms", "bounds", "hard_attention"]


def imported_layers(layer):
    for file in (ROOT / "jaxntp" / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [(prefix + alias.name).split(".") for alias in node.names]
                yield from (name[1] for name in names if name[0] == "jaxntp" and len(name) > 1)


@pytest.mark.parametrize("layer", STACK[1:] + LEAVES)
def test_imports_point_one_way(layer):
    forbidden = STACK[: STACK.index(layer)] if layer in STACK else STACK
    assert set(imported_layers(layer)).isdisjoint(forbidden)


def test_the_loop_and_the_norms_import_no_data_library_and_no_pytorch():
    absent = ["grain", "tensorflow_datasets", "pyarrow", "pydantic", "tensorboardX", "torch", "transformers"]
    modules = "jaxntp.training.loop, jaxntp.norms, benchmarks.ours, benchmarks.checks"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


@pytest.mark.slow
def test_an_install_from_a_git_url_has_every_file_and_finds_its_presets_from_anywhere(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    site, url = tmp_path / "site", f"git+{ROOT.as_uri()}"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, url], check=True)
    tracked = subprocess.check_output(["git", "ls-tree", "-r", "--name-only", "HEAD", "jaxntp", "configs"], cwd=ROOT)
    missing = [
        name for name in tracked.decode().split() if not (site / name.replace("configs", "jaxntp_presets")).exists()
    ]
    assert missing == []
    program = "from jaxntp.config import loading as l; print(l.PRESETS, l.load_config('minintp-9').model.layers)"
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert printed.split() == [str(site / "jaxntp_presets"), "24"]
