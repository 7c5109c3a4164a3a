"""The examples in docstrings, the README and the manual all run."""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxsvm as js

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("jaxsvm/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


def python_of(page):
    """A page's Python blocks as one script, whose line numbers are the page's."""
    lines, is_python = [], False
    for line in page.read_text("utf-8").splitlines():
        if line.startswith("```"):
            is_python, line = line.strip() == "```python", ""
        lines.append(line if is_python else "")
    return "\n".join(lines)


@pytest.mark.parametrize("module", MODULES)
def test_docstring_examples(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(module), verbose=False)
    assert attempted and not failed


@pytest.mark.parametrize("page", [p for p in PAGES if python_of(p).strip()], ids=lambda p: p.name)
def test_python_blocks(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(python_of(page), "utf-8")
    # A process of its own, because a page may configure JAX.
    environment = {**os.environ, "MPLBACKEND": "Agg"}
    assert subprocess.run([sys.executable, script], cwd=tmp_path, env=environment).returncode == 0


def test_links_lead_to_files():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!\w+:)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_one_page_lists_each_public_name_once():
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    public = [*js.__all__, *(f"plot.{name}" for name in js.plot.__all__)]
    assert sorted(re.findall("`(.*?)`", " ".join(first_cells))) == sorted(public)
