"""Fills the report's template. Whatever a record holds stays text."""

from __future__ import annotations

import jinja2
from markupsafe import Markup

from kernsmith.ir.errors import Error
from kernsmith.report import charts
from kernsmith.report.findings import sections
from kernsmith.runtime.files import check_writable, written_whole
from kernsmith.tune.records.database import Database, PathLike
from kernsmith.tune.wording import counted, percent, printable_lines, speedup


def write_report(database: Database | PathLike | None, path: PathLike) -> None:
    """Write a page on all of a database's records. With None for the database, it is the user's cache."""
    check_writable(path)
    records = Database.of(database)
    if not (found := sections(records)):
        raise Error(
            f"there are no records in {records.path or records}: tune first, or name the folder that tuning used"
        )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": _duration, "percent": percent, "counted": counted}
    environment.globals |= {"charts": charts, "speedup": speedup}
    page = environment.get_template("page.html").render(sections=found)
    with written_whole(path) as partial:
        partial.write_text(page, encoding="utf-8")


def _visible(value: object) -> object:
    """Escaping leaves control characters, some of which would reverse the text around a name."""
    return printable_lines(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, name = charts.unit_for(seconds)
    return f"{seconds / unit:,.{2 if seconds < 10 * unit else 1}f} {name}"
