"""The examples in the README and the manual run as written, and the reference pages are complete."""

import re
import shlex
from pathlib import Path

import pytest
import typer

import kernsmith as ks
from kernsmith.cli.app import app, main

ROOT = Path(__file__).parents[1]
MANUAL = ["quickstart", "api", "language", "library", "metaschedule", "pytorch", "scheduling", "tvmscript"]


def text_of(*pages):
    return "\n".join((ROOT / f"{page}.md").read_text() for page in pages)


@pytest.mark.parametrize("page", ["README", *(f"docs/{page}" for page in MANUAL)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == "docs/quickstart":
        for command in re.findall(r"^kernsmith (.*)", text_of(page), re.MULTILINE):
            assert main(shlex.split(command)) == 0, command
    examples = re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_every_public_name_is_in_the_reference():
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", text_of("docs/api", "docs/language")))))
    # The page gives the inverse and hyperbolic functions as a family.
    assert [name for name in dir(ks) if not {name, re.sub("^arc|h$", "", name)} & quoted] == []


def test_every_command_and_option_is_in_the_reference():
    pending, missing = [typer.main.get_command(app)], []
    while pending:
        command = pending.pop()
        commands = getattr(command, "commands", {})
        pending += commands.values()
        options = [option.opts for option in command.params if option.opts[0].startswith("-")]
        for spellings in [*options, *([f" {name}"] for name in commands)]:
            missing += [spellings] * all(spelling not in text_of("docs/cli") for spelling in spellings)
    assert missing == []


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w/.]+\.md|(?=#))#?([\w-]*)\)", page.read_text()):
            linked = page.parent / name if name else page
            assert linked.exists(), f"{page.name} links to {name}"
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in ("", *anchors), f"{page.name} links to {name}#{anchor}"
