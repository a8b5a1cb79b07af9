"""The manual's examples run, its links resolve, and the reference is complete."""

import re
import shlex
from pathlib import Path
from string import Template

import pytest
from typer.main import get_command

import fastrater as fr
from commands import run_command
from example_files import write_example_files
from fastrater.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SELF_CONTAINED_PAGES = ("README.md", "tutorial.md")
COMMANDS = get_command(app).commands
CODE_BLOCK_PATTERN = r"^```(\w*)\n(.*?)^```"
EXTRA_ARGUMENTS = {"compare": ["--warmup", 30, "--draws", 30], "recover": ["--replications", 2]}
ADDRESS_PATTERN = r"tcp://[\w.:-]+"


def iterate_examples(text):
    """Yield, in order, each Python block as text and each command as a list of arguments."""
    variables = {}
    for block in re.finditer(CODE_BLOCK_PATTERN + r"|(?:^    [^\n]*\n)+", text, re.M | re.S):
        if block[1] == "python":
            yield block[2]
            continue
        for line in (block[2] or block[0]).replace("\\\n", " ").splitlines():
            variables |= dict(re.findall(r'^(\w+)="(.*)"$', line))
            for arguments in re.findall(r"(?:^\s*|/bin/)fastrater ([^&]*)", Template(line).safe_substitute(variables)):
                yield shlex.split(arguments, comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys, request):
    """A cluster on loopback replaces any scheduler address, and a temporary directory replaces the root."""
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    names = {"fr": fr, "__name__": "__main__"}
    if page.name not in SELF_CONTAINED_PAGES and any(iterate_examples(text)):
        names |= write_example_files(text)
    if re.search(ADDRESS_PATTERN, text):
        text = re.sub(ADDRESS_PATTERN, request.getfixturevalue("client").scheduler.address, text)
    examples = list(iterate_examples(re.sub(r"(?<=[ \"])/(?=\w)", "", text)))
    assert examples or page.name not in SELF_CONTAINED_PAGES
    for example in examples:
        if isinstance(example, str):
            exec(compile(example, page.name, "exec"), names)
        else:
            code, _, stderr = run_command(capsys, *example, *EXTRA_ARGUMENTS.get(example[0], []))
            assert code == 0 or (code == 3 and example[0] == "compare"), (example, stderr)


def list_heading_anchors(page):
    text = re.sub(CODE_BLOCK_PATTERN, "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for name, heading in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        if not target.exists() or (heading and heading not in list_heading_anchors(target)):
            broken.append(f"{name}#{heading}")
    assert not broken


def test_reference_lists_every_command_function_and_fit_option():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    names = [f"`{name}" for name in COMMANDS] + [
        f"fr.{name}" for name in fr.__all__ if name not in ("Fit", "Comparison")
    ]
    names += [
        f"`{option}`" for parameter in COMMANDS["fit"].params for option in parameter.opts if option.startswith("--")
    ]
    assert not [name for name in names if name not in text]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_modules_named_in_page_exist(page):
    files = [
        path.as_posix() for part in ("fastrater", "kernels", "tests", "bench") for path in (ROOT / part).rglob("*.py")
    ]
    named = re.findall(r"`([\w/]+\.py)`", page.read_text(encoding="utf-8"))
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]
