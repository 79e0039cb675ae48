"""Where the cache lies, and writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import reprlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from kernsmith.ir.errors import Error


def cache_folder() -> Path:
    import platformdirs

    return checked_path(os.environ.get("KERNSMITH_CACHE") or platformdirs.user_cache_dir("kernsmith"))


def checked_path(path: object) -> Path:
    """A path that a user gave. No shell has expanded the `~` in a string, or in `--option=~/name`."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise Error(f"expected a path, as a string or a pathlib.Path, not {reprlib.repr(path)}")
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def written_whole(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block ends well."""
    check_writable(path)
    final = Path(os.path.realpath(checked_path(path)))
    partial = final.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.touch(exist_ok=False)
        mode = (final if final.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(final)
    except OSError as error:
        raise Error(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a path that cannot become a file. Call it before long work whose result goes there."""
    final = os.path.realpath(checked_path(path))
    folder = os.path.dirname(final)
    if os.path.exists(final) and not os.path.isfile(final):
        raise Error(f"cannot write {os.fspath(path)}: it exists and is not a regular file")
    if not os.path.isdir(folder):
        raise Error(f"cannot write {os.fspath(path)}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise Error(f"cannot write {os.fspath(path)}: no permission to write in {folder}")
