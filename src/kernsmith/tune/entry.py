"""`tune`: checks its arguments, starts the workers, and hands the module's tasks to the tuning loop."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, TypeVar

from kernsmith.ir.errors import Error
from kernsmith.ir.graph import Graph, Task
from kernsmith.targets import Target
from kernsmith.tune.clock import Clock
from kernsmith.tune.progress import Callback
from kernsmith.tune.records.database import Database, PathLike
from kernsmith.tune.settings import check_count, check_seconds
from kernsmith.tune.trials.builder import Builder, LocalBuilder
from kernsmith.tune.trials.fleet import Fleet
from kernsmith.tune.trials.runner import LocalRunner, Runner, last_level_cache, runner_at

if TYPE_CHECKING:
    from kernsmith.tune.search.cost_model import CostModel
    from kernsmith.tune.search.explorer import Space
    from kernsmith.tune.search.task_scheduler import TaskScheduler
    from kernsmith.tune.strategies import Strategy

DEFAULT_SECONDS = 60.0
MODULE_EQUALITIES = ("structural", "ignore-ndarray", "ignore-tensor", "anchor-block")

Part = TypeVar("Part")


def tune(
    module: Graph,
    target: Target | str = "cpu",
    work_dir: Database | PathLike | None = None,
    *,
    seconds: float | None = None,
    max_trials_global: int | None = None,
    max_trials_per_task: int | None = None,
    num_trials_per_iter: int | None = None,
    op_names: Sequence[str] | None = None,
    strategy: Strategy | str = "auto",
    cost_model: CostModel | str = "trees",
    task_scheduler: TaskScheduler | str = "gradient",
    space: Space | None = None,
    special_space: Mapping[Task | str, Space] | None = None,
    module_equality: str = "structural",
    builder: Builder | str = "local",
    runner: Runner | str = "local",
    callbacks: Sequence[Callback] | None = None,
    progress: bool = False,
    precision: str | None = None,
    alias: Mapping[Any, Any] | None = None,
    seed: int | None = None,
) -> Database:
    """Search for fast schedules of a module's tasks, and return the database that holds a record of every trial.

    It stops at the first limit reached, and with none given after 60 s. `seconds` is wall time for the whole call.
    `work_dir` is a folder or a Database, by default the user's cache; records already there are built upon.
    `progress` shows a live display.
    """
    check_seconds("seconds", seconds)
    check_count("max_trials_global", max_trials_global)
    check_count("max_trials_per_task", max_trials_per_task)
    check_count("num_trials_per_iter", num_trials_per_iter, least=1)
    check_count("seed", seed)
    limits = seconds, max_trials_global, max_trials_per_task
    clock = Clock(DEFAULT_SECONDS if limits == (None, None, None) else seconds)
    seed = secrets.randbits(32) if seed is None else int(seed)
    if module_equality not in MODULE_EQUALITIES:
        raise Error(f"unknown module_equality {module_equality!r}: use one of {', '.join(MODULE_EQUALITIES)}")
    names = None if op_names is None else _list_of("op_names", op_names, str)
    listeners = _list_of("callbacks", callbacks or (), Callback)
    if not (space is None or callable(space)):
        raise Error(f"space must be a function of a schedule, not {space!r}")
    special_space = special_space or {}
    if not isinstance(special_space, Mapping) or not all(map(callable, special_space.values())):
        raise Error("special_space must be a dict from tasks, or their names, to functions of a schedule")
    database = Database.of(work_dir)
    database.add([], sync=False)  # A folder that cannot be written is reported before any work.
    builder = _part("builder", builder, Builder, {"local": LocalBuilder})
    runner = runner_at(runner) if isinstance(runner, str) else _part("runner", runner, Runner, {"local": LocalRunner})
    target = target if isinstance(target, Target) else runner.target(target)

    with ExitStack() as stack:
        devices = stack.enter_context(closing(runner.open(target)))
        fleet = stack.enter_context(closing(Fleet(builder, devices, target)))

        # These load while the workers start.
        from threadpoolctl import threadpool_limits

        from kernsmith.graph.caches import aliased_partition
        from kernsmith.spaces import default_space
        from kernsmith.tune.campaign import Campaign, Conditions
        from kernsmith.tune.ceilings import Ceilings
        from kernsmith.tune.loop import Limits, TuningLoop
        from kernsmith.tune.search.cost_model import MeteredModel
        from kernsmith.tune.search.tasks import one_for_each_anchor, searches_for, spaces_of, with_names

        if progress:
            from kernsmith.tune.display import Display

            listeners.append(stack.enter_context(closing(Display())))
        strategy, cost_model, task_scheduler = _search_parts(strategy, cost_model, task_scheduler, seed)
        stack.enter_context(threadpool_limits(1))  # Idle BLAS threads spin, on the cores that are being timed.
        model = aliased_partition(module, target, precision, alias)
        special = spaces_of(model.tasks, special_space)
        spaces = {task: special.get(task, space or default_space) for task in with_names(model.tasks, names)}
        if module_equality == "anchor-block":
            spaces = one_for_each_anchor(spaces)
        weight_bytes = sum(array.nbytes for array in model.constants.values())
        cold = len(model.calls) > 1 and weight_bytes > last_level_cache(target.hardware)
        del model  # Its folded weights are not needed again.

        ceilings = Ceilings(spaces, target.hardware, precision or "", cold, clock)
        conditions = Conditions(target, precision or "", ceilings, cold)
        searches = searches_for(spaces, target, database, MeteredModel(cost_model, clock), seed)
        campaigns = [Campaign(search, strategy, conditions) for search in searches]
        for campaign in campaigns:
            campaign.resume(database)
        trial_limits = Limits(max_trials_global, max_trials_per_task, num_trials_per_iter)
        TuningLoop(campaigns, task_scheduler, fleet, ceilings, database, clock, trial_limits, listeners).run()
    return database


def _search_parts(
    strategy: Any, cost_model: Any, scheduler: Any, seed: int
) -> tuple[Strategy, CostModel, TaskScheduler]:
    from kernsmith.tune import strategies
    from kernsmith.tune.search.cost_model import CostModel, RandomModel
    from kernsmith.tune.search.learned_model import MlpModel, TreeModel
    from kernsmith.tune.search.task_scheduler import Gradient, RoundRobin, TaskScheduler

    models = {"trees": TreeModel, "xgb": TreeModel, "mlp": MlpModel, "random": RandomModel}
    return (
        _part("strategy", strategy, strategies.Strategy, strategies.BY_NAME),
        _part("cost_model", cost_model, CostModel, models, seed),
        _part("task_scheduler", scheduler, TaskScheduler, {"gradient": Gradient, "round-robin": RoundRobin}),
    )


def _part(argument: str, value: Any, kind: Any, by_name: Mapping[str, Callable[..., Part]], *settings: Any) -> Part:
    """The user's own object, or a new one of the built-in kind that a name stands for."""
    if isinstance(value, str) and value in by_name:
        return by_name[value](*settings)
    if not isinstance(value, kind):
        offered = ", ".join(map(repr, by_name))
        raise Error(f"unknown {argument} {value!r}: use {offered}, or a {kind.__module__}.{kind.__name__}")
    part: Part = value
    return part


def _list_of(argument: str, values: Any, kind: type[Part]) -> list[Part]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not all(isinstance(value, kind) for value in listed):
        raise Error(f"{argument} must be a list of {kind.__name__} objects, not {values!r}")
    return listed
