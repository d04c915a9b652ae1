"""The code in the README and the docs runs. A page's Python blocks share one namespace and one empty folder.

A block with a `title` is a whole program of that name, which the test that needs it gets from `script`.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import torch_tfrecord as tfr
from tests.conftest import ROOT
from tests.support import free_port

DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
_BLOCK = re.compile(r'```python(?: title="(\S+)")?\n(.*?)```', re.DOTALL)
_COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", re.MULTILINE)


def _scripts(page):
    return {title: code for title, code in _BLOCK.findall(page.read_text()) if title}


def script(name):
    (code,) = [_scripts(page)[name] for page in PAGES if name in _scripts(page)]
    return code


def code_of(page):
    return "\n".join(code for title, code in _BLOCK.findall(page.read_text()) if not title)


def _name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=_name)
def test_a_pages_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    for name, code in _scripts(TUTORIAL).items():
        (tmp_path / name).write_text(code)
    port = free_port()
    variables = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PET_MASTER_ADDR": "127.0.0.1",  # these three are torchrun's flags
        "PET_LOCAL_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(port),
    }
    commands = _COMMAND.findall(TUTORIAL.read_text())
    assert set(_scripts(TUTORIAL)) <= {command.split()[-1] for command, _ in commands}
    for command, shown in commands:
        result = subprocess.run(shlex.split(command), cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        pattern = ".*".join(map(re.escape, shown.split("...\n")))
        assert re.fullmatch(pattern, result.stdout, re.DOTALL), result.stdout


def test_every_other_script_is_used_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    titles = [title for page in PAGES if page != TUTORIAL for title in _scripts(page)]
    assert [title for title in titles if f'"{title}"' not in tests] == []


def test_the_reference_has_every_public_name():
    documented = re.findall(r"^::: torch_tfrecord\.(\w+)$", "".join(map(Path.read_text, PAGES)), re.MULTILINE)
    assert sorted(documented) == tfr.__all__


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_into_the_docs_lead_somewhere(name):
    """`make docs` checks those between the docs' own pages."""
    for path, anchor in re.findall(r"\]\((?!https?:|#)([^)#]+)#?([^)]*)\)", (ROOT / name).read_text()):
        assert (ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text().lower(), re.MULTILINE)
            assert anchor in ["-".join(re.findall(r"[\w']+", heading)).replace("'", "") for heading in headings], anchor
