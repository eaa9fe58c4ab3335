"""The code in the docs runs, their commands exist, and their links lead somewhere."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from infini.cli import make_parser
from infini.dispatch.selection import Selection
from scripts import public_surface
from tests.support import cpp

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
RUN_ELSEWHERE = {"CONTRIBUTING.md", "linking.md", "pytorch.md", "vendors.md"}
"""Their code adds an operator, a slot or a device, so the tests of those run it."""


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_code_runs(page):
    names = {}
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), names)
    for session in blocks(page, "pycon"):
        test = doctest.DocTestParser().get_doctest(session, names, page.name, None, 0)
        assert not doctest.DocTestRunner().run(test).failed


def test_the_cpp_program_prints_what_it_says(tmp_path):
    (source,) = blocks(ROOT / "docs/cpp.md", "cpp")
    (tmp_path / "main.cc").write_text(source)
    printed = cpp.run(cpp.build(tmp_path / "main", tmp_path / "main.cc")).stdout
    assert printed == re.findall(r"printf.*// (.*\n)", source)[0]


def commands(program):
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    found = [re.fullmatch(rf"(?:\w+=\S+ )*{program} (.*)", line) for line in lines]
    assert any(found)
    return [shlex.split(match[1], comments=True) for match in found if match]


def test_the_commands_parse():
    parser = make_parser()
    for arguments in commands("infini"):
        assert parser.parse_args(arguments).run


def test_the_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert {word for words in commands("make") for word in words if "=" not in word} <= set(targets)


def test_the_selection_is_valid(tmp_path):
    (text,) = blocks(ROOT / "docs/settings.md", "json")
    (tmp_path / "ops.json").write_text(text)
    selection = Selection(str(tmp_path / "ops.json"))
    assert [slot for slot in range(32) if selection.has_slot("mul", slot)] == [0, 8]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_every_variable_is_documented():
    names = set(
        re.findall(r"variable INFINI_OPS_(\w+)", public_surface.SNAPSHOT.read_text("utf-8"))
    )
    assert "THREADS" in names
    documented = re.findall(r"INFINI_OPS_([A-Z_]+)", (ROOT / "docs/settings.md").read_text("utf-8"))
    assert names == set(documented)
