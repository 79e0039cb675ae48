"""kernsmith: an auto-tuning tensor compiler. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

_HOMES = {
    "api": ["ScheduledModule", "apply_database", "compile", "extract_tasks"],
    "export.library": ["export_library"],
    "export.web": ["export_web"],
    "frontends.onnx": ["from_onnx"],
    "frontends.script": ["from_script"],
    "frontends.torch": ["from_torch"],
    "ir.errors": ["CompilerError", "Error", "ScheduleError"],
    "report": ["write_report"],
    "runtime": ["Executable", "load"],
    "schedule": ["Schedule"],
    "targets": ["Target"],
    "tune.trials.builder": ["LocalBuilder"],
    "tune.cluster": ["DaskRunner"],
    "tune.records.database": ["Database", "UnionDatabase"],
    "tune.entry": ["tune"],
    "tune.trials.errors": ["DeviceLostError"],
    "tune.progress": ["Callback"],
    "tune.records.record": ["TuningRecord"],
    "tune.remote.runner": ["RemoteRunner"],
    "tune.trials.runner": ["EvaluatorConfig", "LocalRunner"],
}
_SUBMODULES = ["ops"]

if TYPE_CHECKING:
    from kernsmith import ops as ops
    from kernsmith.api import *  # noqa: F403
    from kernsmith.export.library import export_library as export_library
    from kernsmith.export.web import export_web as export_web
    from kernsmith.frontends.onnx import from_onnx as from_onnx
    from kernsmith.frontends.script import from_script as from_script
    from kernsmith.frontends.torch import from_torch as from_torch
    from kernsmith.ir.errors import CompilerError as CompilerError
    from kernsmith.ir.errors import Error as Error
    from kernsmith.ir.errors import ScheduleError as ScheduleError
    from kernsmith.lang import *  # noqa: F403
    from kernsmith.report import write_report as write_report
    from kernsmith.runtime import Executable as Executable
    from kernsmith.runtime import load as load
    from kernsmith.schedule import Schedule as Schedule
    from kernsmith.targets import Target as Target
    from kernsmith.tune.cluster import DaskRunner as DaskRunner
    from kernsmith.tune.entry import tune as tune
    from kernsmith.tune.progress import Callback as Callback
    from kernsmith.tune.records.database import Database as Database
    from kernsmith.tune.records.database import UnionDatabase as UnionDatabase
    from kernsmith.tune.records.record import TuningRecord as TuningRecord
    from kernsmith.tune.remote.runner import RemoteRunner as RemoteRunner
    from kernsmith.tune.trials.builder import LocalBuilder as LocalBuilder
    from kernsmith.tune.trials.errors import DeviceLostError as DeviceLostError
    from kernsmith.tune.trials.runner import EvaluatorConfig as EvaluatorConfig
    from kernsmith.tune.trials.runner import LocalRunner as LocalRunner
else:
    # The first import of a subpackage binds its name here. Get that over with, and leave the name to the function.
    importlib.import_module("kernsmith.tune")
    del globals()["tune"]

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return __dir__()
        if name in _SUBMODULES:
            return importlib.import_module(f"kernsmith.{name}")
        home = next((home for home, names in _HOMES.items() if name in names), "lang")
        if home == "lang" and (name.startswith("_") or name not in __dir__()):
            raise AttributeError(f"module 'kernsmith' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"kernsmith.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        language = importlib.import_module("kernsmith.lang").__all__
        return [*language, *_SUBMODULES, *(name for names in _HOMES.values() for name in names)]
