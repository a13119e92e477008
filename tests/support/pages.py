"""Running the code on a page of the docs."""

import re
import sys
import types
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def code_of_all(root):
    """By page, the blocks in each language, and the code that stands in its sentences."""
    found = {}
    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        inline = list(dict.fromkeys(re.findall(r"`([^`]+)`", prose)))
        found[page.name] = {"inline": inline, **{x: blocks(page, x) for x in ("python", "sh", "json", "toml")}}
    return found


def as_module(name, source, monkeypatch):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec(source, vars(module))
    return module
