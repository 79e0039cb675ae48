"""The errors that a user can cause."""


class Error(Exception):
    """The base of every error that a user can cause. Its message names the cause and the way out."""


class ScheduleError(Error):
    """A scheduling step that would change the result, or that the target cannot run."""


class CompilerError(Error):
    """A back-end compiler refused generated code. The message holds the compiler's own."""


def missing_extra(what: str, extra: str) -> str:
    """The message for a feature whose optional packages are not installed."""
    return f"{what} needs an extra: run `pip install '.[{extra}]'` in kernsmith's source folder"
