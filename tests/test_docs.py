"""Runs each page's Python blocks and `$ jmmd` lines, in order, in one namespace and folder."""

import re
import shlex
from pathlib import Path

import jax
import pytest

from jmmd._cli import main

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```|^\$ jmmd ([^\n]*)", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE.search(p.read_text("utf-8"))
]


@pytest.mark.docs
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    namespace = {"__name__": "example"}
    for code, command in EXAMPLE.findall(page.read_text("utf-8")):
        if code:
            exec(compile(code, page.name, "exec"), namespace)
        else:
            assert main(shlex.split(command)) == 0
            jax.config.update("jax_compilation_cache_dir", None)
