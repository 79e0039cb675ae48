"""Measures the tuner itself: how soon each strategy finds a fast schedule, and how a model's time settles.

Winners are picked by the tuner's own noisy times, so every winner is timed again here, in alternating rounds.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from scipy.stats import spearmanr

import kernsmith as ks
from benchmarks.cases import Case
from benchmarks.suites import SUITES, cases_of
from benchmarks.summary import markdown
from benchmarks.worker import one_round, time_on_host
from kernsmith.tune.records.identity import Identity
from kernsmith.tune.search.features import prior
from kernsmith.tune.search.learned_model import MlpModel, TreeModel
from kernsmith.tune.search.task_scheduler import Gradient

STRATEGIES = ("evolutionary", "descent", "annealing", "q-learning", "replay-trace", "replay-func")
MIB = 2**20
PLACINGS = 5


class Log(ks.Callback):
    """Keeps each trial with its time of arrival and, now and then, the memory of this process and its workers."""

    def __init__(self, keep_records: bool) -> None:
        self.trials: list[tuple[float, ks.TuningRecord]] = []
        self.memory: list[tuple[int, int]] = []
        self.progress: Any = None
        self._keep_records = keep_records

    def on_trial(self, record: ks.TuningRecord, progress: Any) -> None:
        if self._keep_records:
            self.trials.append((progress.elapsed, record))
        elif progress.trials % 200 == 0:
            self.memory.append((progress.trials, memory_in_use()))

    def on_finish(self, progress: Any) -> None:
        self.progress = progress


def memory_in_use() -> int:
    """With shared pages counted once."""
    me = psutil.Process()
    return sum(process.memory_full_info().pss for process in (me, *me.children(recursive=True)))


def module_of(case: Case) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        job = case.write(Path(folder), case.reference().shape)
        return ks.from_onnx(job["onnx"], dims=job["dims"])


def raced(case: Case, executables: Mapping[Any, ks.Executable], rounds: int) -> dict[Any, float]:
    inputs, times = case.inputs(), defaultdict(list)
    for _ in range(rounds):
        for key, executable in executables.items():
            times[key].append(one_round(functools.partial(time_on_host, functools.partial(executable, **inputs)), 0.02))
    return {key: statistics.median(taken) for key, taken in times.items()}


def compiled(module: Any, records: list[ks.TuningRecord]) -> ks.Executable:
    database = ks.Database.in_memory()
    database.add(records)
    return ks.compile(module, database=database)


def strategies(cases: list[Case], seconds: float) -> str:
    """The time of each strategy's best schedule so far, as a share of the default's: geometric means over the cases."""
    marks = [seconds / 4, seconds / 2, seconds]
    shares, rates = defaultdict(list), defaultdict(list)
    for seed, case in enumerate(cases):
        module, winners = module_of(case), {}
        for strategy in STRATEGIES:
            log, database = Log(keep_records=True), ks.Database.in_memory()
            ks.tune(module, work_dir=database, seconds=seconds, strategy=strategy, seed=seed, callbacks=[log])
            rates[strategy].append(log.progress.trials / log.progress.elapsed)
            for mark in marks[:-1]:
                so_far = [record for elapsed, record in log.trials if elapsed <= mark and not record.failure]
                winners[strategy, mark] = sorted(so_far, key=lambda record: record.seconds)[:1]
            winners[strategy, seconds] = database.best_records()
        distinct = {tuple(record.trace for record in records): records for records in ([], *winners.values())}
        times = raced(case, {key: compiled(module, records) for key, records in distinct.items()}, rounds=9)
        for key, records in winners.items():
            shares[key].append(times[tuple(record.trace for record in records)] / times[()])
    rows = [["Strategy", *(f"{mark:g} s" for mark in marks), "Trials a second"]]
    for strategy in STRATEGIES:
        means = (statistics.geometric_mean(shares[strategy, mark]) for mark in marks)
        rows.append([strategy, *(f"{mean:.3f}" for mean in means), f"{statistics.mean(rates[strategy]):.0f}"])
    return markdown(rows)


def placed_and_raced(case: Case, module: Any, databases: Mapping[str, ks.Database]) -> dict[str, float]:
    """Where its weights happen to lie moves a model's time by a percent or two, so each is compiled several times."""
    races = [
        raced(case, {name: ks.compile(module, database=database) for name, database in databases.items()}, rounds=9)
        for _ in range(PLACINGS)
    ]
    return {name: statistics.median(race[name] for race in races) for name in databases}


def settling(case: Case, seconds: float, seeds: int, long_seconds: float) -> str:
    """A model's time after a short tuning from several seeds, and after one long tuning that never stops early."""
    before = memory_in_use()
    module = module_of(case)
    held = sum(array.nbytes for array in module.constants.values())
    runs = {f"seed {seed}, {seconds:g} s": {"seconds": seconds, "seed": seed} for seed in range(seeds)}
    runs[f"{long_seconds:g} s"] = {"seconds": long_seconds, "seed": seeds, "task_scheduler": Gradient(patience=None)}
    with tempfile.TemporaryDirectory() as folder:
        databases, logs = {name: ks.Database(Path(folder) / name) for name in runs}, {}
        for name, settings in runs.items():
            logs[name] = Log(keep_records=False)
            ks.tune(module, work_dir=databases[name], callbacks=[logs[name]], **settings)
        times = placed_and_raced(case, module, {"untuned": ks.Database.in_memory(), **databases})
        correlations = rank_correlations(databases[name].get_all_tuning_records())
    rows = [["Tuning", "Trials", "Milliseconds"]]
    rows += [[key, str(logs[key].progress.trials if key in logs else 0), f"{t * 1e3:.2f}"] for key, t in times.items()]
    samples = logs[name].memory
    quarters = [part for part in np.array_split(np.array(samples), 4) if len(part)]
    memory = ", ".join(f"{(part[:, 1].max() - before - held) / MIB:.0f} by trial {part[-1, 0]}" for part in quarters)
    return "\n\n".join(
        [markdown(rows), f"Most MiB beyond the model's weights: {memory}", correlations, str(logs[name].progress)]
    )


def rank_correlations(records: list[ks.TuningRecord]) -> str:
    """The median over tasks of Spearman's correlation with its times, of a model that has seen only the others."""
    by_task = defaultdict(list)
    for record in records:
        by_task[record.task_key].append(record)
    found = defaultdict(list)
    for key, own in by_task.items():
        if len(own) < 30:
            continue
        task, points, times = Identity.of(own[0]), [record.point for record in own], [record.seconds for record in own]
        found["prior"].append(spearmanr(prior(points), times).statistic)
        for name, kind in (("trees", TreeModel), ("mlp", MlpModel)):
            model = kind(optimism=0)
            for record in records:
                if record.task_key != key and record.family == task.family:
                    model.update(Identity.of(record), record.point, record.seconds)
            model.train(task, seconds=60)
            found[name].append(spearmanr(model.predict(task, points), times).statistic)
    medians = ", ".join(f"{name} {statistics.median(values):.2f}" for name, values in found.items())
    return f"Rank correlation on unseen tasks, over {len(found['prior'])} tasks: {medians}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search", description=__doc__)
    add = parser.add_argument
    add("study", choices=["strategies", "settling"])
    add("suite", choices=SUITES)
    add("--cases", nargs="+", default=[""], metavar="TEXT", help="keep the cases whose names contain one of these")
    add("--seconds", type=float, default=8, help="of each tuning")
    add("--seed", type=int, default=0, help="of the random suite")
    add("--count", type=int, default=5, help="of the random suite's cases, or of the seeds when settling")
    add("--long-seconds", type=float, default=1200)
    options = parser.parse_args()
    cases = cases_of(options.suite, options.seed, options.count)
    cases = [case for case in cases if any(text in case.name for text in options.cases)]
    if options.study == "strategies":
        print(strategies(cases, options.seconds))
    else:
        for case in cases:
            print(case.name, settling(case, options.seconds, options.count, options.long_seconds), sep="\n\n")


if __name__ == "__main__":
    main()
