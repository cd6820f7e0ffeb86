import doctest
import re
from pathlib import Path

import pytest

import jaxntp
from jaxntp.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [
    pytest.param(page, id=page.name, marks=pytest.mark.slow if page.name == "extending.md" else ())
    for page in PAGES
    if ">>> " in page.read_text()
]


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_every_example_gives_what_the_page_shows(page, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testfile(str(page), module_relative=False, globs={"run": tiny_run}, encoding="utf-8")
    assert results.attempted and not results.failed


@pytest.mark.parametrize("module", [jaxntp, jaxntp.norms, jaxntp.bounds, jaxntp.hard_attention])
def test_the_reference_lists_exactly_the_public_names(module):
    section = (ROOT / "docs/api.md").read_text().partition(f"## `{module.__name__}`\n")[2].partition("\n## ")[0]
    listed = {
        name for cell in re.findall(r"^\| (.*?) \|", section, re.MULTILINE) for name in re.findall(r"`(\w+)", cell)
    }
    assert listed == set(module.__all__) - {"bounds", "hard_attention", "norms"}


def test_the_readme_shows_every_command_and_every_page():
    readme = PAGES[0].read_text()
    assert [name for name in COMMANDS if f"jaxntp {name}" not in readme] == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
