"""The arguments and options that several commands take, and how their text is read."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import kernsmith as ks
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent

SOURCES = "An .onnx, .pt2 or TVMScript file, hf:OWNER/REPO/PATH.onnx, or a workload such as yolo:9 or op:t2d."

Source = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCES, show_default=False)]
TargetSpec = Annotated[
    str | None, typer.Option("--target", help="cpu (the default), cuda, opencl, webgpu, a tag or an llvm string.")
]
Threads = Annotated[int | None, typer.Option("--threads", help="CPU threads. Default: all that the process may use.")]
Device = Annotated[int | None, typer.Option("--device", help="The number of the GPU that runs a .ksx file.")]
Precision = Annotated[
    str | None, typer.Option("--precision", help="Narrow the operands of contractions to tf32, bfloat16 or float16.")
]
WorkDir = Annotated[
    Path | None, typer.Option("--work-dir", help="The tuning database's folder. Default: the user's cache.")
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="Fix a size, as batch=1, or bound it, as seq=1:512. Repeatable."),
]
ElementType = Annotated[str | None, typer.Option("--dtype", help="A built-in workload's type. Default: float32.")]
Inputs = Annotated[
    list[str] | None, typer.Option("--input", metavar="NAME=FILE", help="An input's .npy file. Repeatable.")
]
Host = Annotated[
    str | None,
    typer.Option("--host", help="The processor beside a GPU, for a .so: llvm -mtriple=aarch64-linux-android."),
]
RunnerUrl = Annotated[
    str,
    typer.Option("--runner", metavar="URL", help="Where the device is: ssh://USER@HOST, adb://SERIAL or a cluster."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def target_of(spec: str | None, threads: int | None) -> ks.Target:
    return ks.Target("cpu" if spec is None else spec, threads=threads)


def parsed_dims(texts: Sequence[str] | None) -> dict[str, Extent]:
    """`NAME=SIZE`, `NAME=MIN:MAX`, or `NAME=MIN:MAX:TYPICAL,...`."""
    dims: dict[str, Extent] = {}
    for text in texts or ():
        found = re.fullmatch(r"(.+)=(\d{1,18})(?::(\d{1,18})(?::(\d{1,18}(?:,\d{1,18})*))?)?", text)
        if found is None:
            raise Error(f"cannot read --dim {text}: write it as batch=1, as seq=1:512, or as seq=1:512:16,128")
        name, least, most, typical = found.groups()
        if name in dims:
            raise Error(f"--dim gives {name!r} twice")
        usual = [int(size) for size in typical.split(",")] if typical else []
        dims[name] = int(least) if most is None else ks.dim(name, min=int(least), max=int(most), typical=usual)
    return dims


def module_of(source: str, dims: Sequence[str] | None, dtype: str | None) -> ks.Module:
    from kernsmith.frontends.sources import from_source

    return from_source(source, parsed_dims(dims), dtype)
