"""Running the code on a page of the docs."""

import re
import shlex
import sys
import types
from pathlib import Path

from zoo.cli import main

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def as_module(name, source, monkeypatch):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec(source, vars(module))
    return module


def run_commands(page):
    """On the tests' own devices, and with a hundredth of the steps."""
    for line in "".join(blocks(page, "sh")).splitlines():
        line = re.sub(r"--steps (\d+)", lambda match: f"--steps {max(1, int(match[1]) // 100)}", line)
        assert main(shlex.split(line.replace("--simulate 4", ""))[1:]) == 0, line
