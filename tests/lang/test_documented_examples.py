"""The Python in the manual's pages on defining and importing models runs as written."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["language", "tvmscript", "pytorch"])
def test_the_examples_run(page):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
