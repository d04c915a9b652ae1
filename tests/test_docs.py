"""The code in the README and the docs runs. A page's Python blocks share one namespace and one empty folder.

A block below `<!-- script: NAME -->` is a whole program, which the test that needs it gets from `script`.
"""

import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"(?:<!-- script: (\S+) -->\n)?```python\n(.*?)```", re.DOTALL)


def script(name):
    (code,) = [code for page in PAGES for label, code in _BLOCK.findall(page.read_text()) if label == name]
    return code


def _code(page):
    return "\n".join(code for label, code in _BLOCK.findall(page.read_text()) if not label)


@pytest.mark.parametrize("page", [page for page in PAGES if _code(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(_code(page))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_script_is_used_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    labels = [label for page in PAGES for label, _ in _BLOCK.findall(page.read_text()) if label]
    assert [label for label in labels if f'"{label}"' not in tests] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
