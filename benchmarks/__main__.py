"""Compares kernsmith with its peers, on the same inputs and threads. Each side runs in its own process."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.harness import Side, measure
from benchmarks.interfaces import INTERFACES
from benchmarks.sides import OURS, SIDES, UNTUNED
from benchmarks.suites import SUITES, cases_of, sampled, through
from benchmarks.summary import Results, cells, geometric_means, ratios, table
from kernsmith.runtime.files import written_whole
from kernsmith.targets.local_cpu import usable_threads


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=SUITES, metavar="SUITE", help=f"any of: {', '.join(SUITES)}")
    add("--cases", nargs="+", default=[""], metavar="TEXT", help="keep the cases whose names contain one of these")
    ways = ", ".join(INTERFACES)
    add("--interfaces", nargs="*", choices=INTERFACES, metavar="WAY", help=f"any of: {ways}; alone, all of them")
    add("--sample", type=int, metavar="N", help="keep N cases of each suite, drawn from the seed")
    add("--untuned", action="store_true", help="time kernsmith untuned too, beside the peers and the tuned one")
    add("--peers", nargs="*", choices=list(SIDES)[1:], help="default: the three libraries; on CUDA, pytorch")
    add("--target", help="default: cuda for the gpu- suites, else cpu")
    add("--threads", type=int, default=usable_threads())
    add("--seconds", type=float, default=10, help="of tuning for each case, from an empty database; 0 for none")
    add("--seed", type=int, default=0, help="of drawn shapes, and of a sample")
    add("--count", type=int, default=14, help="of the random suite's cases")
    add("--rounds", type=int, default=5)
    add("--round-seconds", type=float, default=0.1)
    add("--tvm-python", metavar="PYTHON", help="an interpreter with TVM, XGBoost and onnx; adds metaschedule as a peer")
    add("--tvm-trials", type=int, default=64, help="for each task")
    add("--tvm-work-dir", metavar="DIR", help="keep MetaSchedule's records there, and use those of an earlier run")
    add("--json", type=Path, metavar="FILE", help="written again after every case")
    add("--list", action="store_true", help="print the cases' names, and stop")
    return parser


def write_json(path: Path, settings: dict[str, object], results: Results) -> None:
    cases = {
        case: {"sides": {name: asdict(result) for name, result in sides.items()}, "ratios": ratios(sides)}
        for case, sides in results.items()
    }
    means = {peer: {"ratio": mean, "cases": count} for peer, (mean, count) in geometric_means(results).items()}
    with written_whole(path) as partial:
        partial.write_text(json.dumps({"settings": settings, "geometric_means": means, "cases": cases}, indent=1))


def chosen_cases(suite: str, options: argparse.Namespace) -> list[Case]:
    cases = cases_of(suite, options.seed, options.count)
    if options.interfaces is not None:
        cases = through(cases, options.interfaces or list(INTERFACES))
    cases = [case for case in cases if any(text in case.name for text in options.cases)]
    return cases if options.sample is None else sampled(cases, options.sample, options.seed)


def main(arguments: list[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    cases = list({case.name: case for suite in options.suites for case in chosen_cases(suite, options)}.values())
    if not cases:
        parser().error("no case's name contains that: see --list")
    if options.list:
        print("\n".join(case.name for case in cases))
        return 0
    target = options.target or ("cuda" if options.suites[0].startswith("gpu-") else "cpu")
    on_cuda = target.split()[0] == "cuda"
    usual = ["pytorch"] if on_cuda else ["onnxruntime", "openvino", "pytorch"]
    peers = [*(usual if options.peers is None else options.peers), *(["metaschedule"] if options.tvm_python else [])]
    if on_cuda and set(peers) - {"pytorch", "torch.compile", UNTUNED}:
        parser().error("on CUDA the peers are pytorch and torch.compile")
    if on_cuda and any(case.interface != "numpy" for case in cases):
        parser().error("on CUDA there is one interface: leave out --interfaces")
    settings = {"target": target, "threads": options.threads, "seconds": options.seconds, "trials": options.tvm_trials}
    settings["tvm_work_dir"] = options.tvm_work_dir and str(Path(options.tvm_work_dir).resolve())

    results: Results = {}
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        sides = []
        for name in dict.fromkeys(["kernsmith", *[UNTUNED] * options.untuned, *peers]):
            python = options.tvm_python if name == "metaschedule" and options.tvm_python else sys.executable
            sides.append(stack.enter_context(contextlib.closing(Side(name, python, Path(logs) / name))))
        for case in cases:
            results[case.name] = measure(case, sides, settings, options.rounds, options.round_seconds)
            print(*cells(case.name, results[case.name]), sep="  |  ", file=sys.stderr, flush=True)
            if options.json:
                write_json(options.json, settings | {"seed": options.seed}, results)
    print(table(results, {case.name: case.interface for case in cases}))
    return int(any(sides[name].error for sides in results.values() for name in OURS & set(sides)))


if __name__ == "__main__":
    sys.exit(main())
