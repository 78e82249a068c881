"""The manual's links lead somewhere, and its examples use commands and flags that exist."""

import importlib
import re
import shlex

import pytest
import typer

from running import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
# A program at the start of a line or after a prompt, a pipe or `&&`, perhaps with a path, and the rest of its command.
COMMAND = re.compile(r"(?:^|[$|&;] )(?:\S*/bin/|\S+ .* -m mixres_)?(device|ingest|trainer) +([^\n|&;]*)", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def commands(text):
    """Each command in the shell blocks, as its words. In a block with prompts, the other lines are output."""
    for language, block in CODE_BLOCK.findall(text):
        if language in ("", "sh", "console"):
            lines = block.replace("\\\n", " ").splitlines()
            typed = [line for line in lines if line.startswith("$ ")] or lines
            for program, rest in COMMAND.findall("\n".join(re.sub(r"(^| )#.*", "", line) for line in typed)):
                yield [program, *shlex.split(rest)]


def unknown_words(program, *words):
    """The subcommand, or else the flags, that the program does not have."""
    command = typer.main.get_command(importlib.import_module(f"mixres_{program}.cli").app)
    for word in words:
        if hasattr(command, "commands") and word != "--help":
            if word not in command.commands:
                return [word]
            command = command.commands[word]
    flags = {"--help", *(flag for each in command.params for flag in each.opts)}
    return [word for word in words if word.startswith("--") and word.partition("=")[0] not in flags]


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    assert not list(broken_links(page))


@each_page
def test_every_command_in_a_code_block_exists_with_its_flags(page):
    assert not {
        shlex.join(words): unknown for words in commands(page.read_text()) if (unknown := unknown_words(*words))
    }


def test_a_missing_page_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The fleet's `folder`\n[a](#the-fleets-folder) [b](page.md#fleet) [c](gone.md) [d](https://a.b)")
    assert list(broken_links(page)) == ["page.md#fleet", "gone.md"]


def test_a_wrong_command_or_flag_is_found():
    text = (
        "```sh\narecord -t raw | ~/bin/device run --chekc  # then; ingest it\ntrainer fit && trainer ship\n"
        "trainer experiment toy --seeds 2 \\\n  --steps 3\n```\n"
        "```console\n$ ingest status --json\ndevice   state\n```\n"
    )
    assert [unknown_words(*words) for words in commands(text)] == [["--chekc"], [], ["ship"], ["--steps"], []]
