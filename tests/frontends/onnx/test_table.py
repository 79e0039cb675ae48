"""The docs' table of operators is the one that the code gives."""

from pathlib import Path

from kernsmith.frontends.onnx.table import document


def test_the_table_is_current():
    page = Path(__file__).parents[3] / "docs" / "operators.md"
    assert page.read_text() == document(), "run: python -m kernsmith.frontends.onnx.table > docs/operators.md"
