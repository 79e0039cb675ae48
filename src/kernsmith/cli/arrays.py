"""Reads a command's inputs from `.npy` files, and writes its outputs to an `.npz` file."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from kernsmith.ir.errors import Error
from kernsmith.runtime.executable import Port
from kernsmith.runtime.files import checked_path, written_whole
from kernsmith.runtime.memory import Array


def read_inputs(ports: Sequence[Port], texts: Sequence[str] | None) -> dict[str, Array]:
    """Each text is `NAME=FILE`, or just the file where there is one input. Either part may itself hold a `=`."""
    types = {port.name: port.dtype for port in ports}
    arrays: dict[str, Array] = {}
    for text in texts or ():
        if names := [name for name in types if text.startswith(f"{name}=")]:
            name = max(names, key=len)
            path = text[len(name) + 1 :]
        elif len(ports) == 1 and ("=" not in text or Path(text).exists()):
            name, path = ports[0].name, text
        else:
            raise Error(f"--input {text} names no input: write NAME=FILE, with one of {', '.join(map(repr, types))}")
        if name in arrays:
            raise Error(f"--input gives {name!r} twice")
        array = _read(path)
        # The format has no name for bfloat16, and keeps it as pairs of bytes.
        is_bfloat16 = array.dtype == np.dtype("V2") and types[name].name == "bfloat16"
        arrays[name] = array.view(types[name]) if is_bfloat16 else array
    return arrays


def write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    # `np.savez` takes names as keywords, and so cannot write one called "file".
    with written_whole(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _read(path: str) -> Array:
    try:
        with checked_path(path).open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except ValueError as error:
        raise Error(f"cannot read {path} as a .npy file ({error}): write one array with numpy.save") from None
