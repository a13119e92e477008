"""The pages that are whole programs run, as they stand today and as each release had them."""

import re
import shlex

import pages
import pytest
from releases import RELEASES, recorded

from zoo.cli import main

# By page, the name of the module that it asks for.
PAGES = {
    "README.md": "page",
    "tutorial.md": "sandwich",
    "architectures.md": "granite",
    "own-model.md": "my_models",
    "changing-models.md": "page",
    "hooks.md": "page",
}
SHORTER = {r"--simulate \d+": "", r"(--steps |steps=|every\(|range\()(\d)00+": r"\1\2", r"--steps \d0\b": "--steps 1"}
RUN_ELSEWHERE = (
    "README.md",
    "own-model.md",
    "changing-models.md",
    "hooks.md",
)  # today's, with checks of what they give


def program_of(manual, page):
    return manual[page]["python"], [] if page == "README.md" else manual[page]["sh"]


def programs():
    today = pages.code_of_all(pages.DOCS.parent)
    seen = [program_of(today, page) for page in RUN_ELSEWHERE]
    for name, manual in {"today": today, **{x.name: recorded(x, "docs") for x in RELEASES}}.items():
        for page in PAGES.keys() & manual.keys():
            program = program_of(manual, page)
            if program not in seen:
                seen.append(program)
                yield pytest.param(PAGES[page], *program, id=f"{name}-{page}")


def shortened(blocks):
    text = "\n".join(blocks)
    for long, short in SHORTER.items():
        text = re.sub(long, short, text)
    return text


@pytest.mark.slow
@pytest.mark.parametrize(("module", "python", "commands"), sorted(programs(), key=lambda case: case.id))
def test_a_page_runs(module, python, commands, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_bytes(corpus.read_bytes())
    pages.as_module(module, shortened(python), monkeypatch)
    for line in filter(None, shortened(commands).splitlines()):
        assert main(shlex.split(line)[1:]) == 0, line
    assert any(tmp_path.glob("**/_CHECKPOINT_METADATA"))
