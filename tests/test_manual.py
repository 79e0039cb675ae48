"""The Python in the README and the manual runs as written."""

import re
from pathlib import Path

import pytest

PAGES = ["README", *(f"docs/{page}" for page in ("api", "language", "pytorch", "scheduling", "tvmscript"))]
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_every_link_between_pages_leads_to_one():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([\w/.]+\.md)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
