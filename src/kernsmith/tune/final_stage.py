"""The end of a call of `tune`: sets time aside for the finals, and holds each task's on one device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

from kernsmith.ir.errors import ScheduleError
from kernsmith.tune.campaign import Campaign
from kernsmith.tune.clock import CLOSING_SECS, Clock
from kernsmith.tune.finals import Finalist
from kernsmith.tune.records.database import Database
from kernsmith.tune.trials.errors import DeviceLostError, TrialError
from kernsmith.tune.trials.fleet import Fleet
from kernsmith.tune.trials.runner import Bench, Times

_SHARE = 0.06  # Of the time, beyond what loading the finalists takes.
_SHORTEST_SECS = 0.1  # Where there is no limit on time.
_LONGEST_SECS = 1.0
_STRAGGLER_SECS = 0.2


class _Final(NamedTuple):
    campaign: Campaign
    finalists: list[Finalist]
    bench: Bench


class FinalStage:
    def __init__(self, fleet: Fleet, database: Database, clock: Clock, notice: Callable[[str], None]) -> None:
        self._fleet, self._database, self._clock, self._notice = fleet, database, clock, notice
        self.build_secs = 0.0  # The latest.
        self.measure_secs: dict[Campaign, float] = {}  # The least, for each task.

    @property
    def campaigns(self) -> list[Campaign]:
        """Those that need a final."""
        return [campaign for campaign in self.measure_secs if len(campaign.finals.field) > 1]

    @property
    def reserve(self) -> float:
        """The seconds to keep back from the search."""
        campaigns = self.campaigns
        timing = min(_SHARE * (self._clock.seconds or 0), _LONGEST_SECS * math.ceil(len(campaigns) / self._lanes))
        return 2 * CLOSING_SECS + timing + self._loading_secs(campaigns)

    def hold(self, builds: Sequence[Future[Any]]) -> None:
        """`builds` are those that the search leaves behind."""
        clock, fleet = self._clock, self._fleet
        waiting = sorted(self.campaigns, key=_stake, reverse=True)
        for campaign in waiting:
            campaign.admit_holder(self._database)  # Another tuner may have finished meanwhile.
        self._rebuild(waiting, builds)
        lanes = min(self._lanes, len(waiting))
        allowed = _SHARE * (clock.seconds or clock.elapsed) * lanes
        if clock.seconds is None:
            allowed = max(allowed, _SHORTEST_SECS * len(waiting))
        running: dict[Future[list[Times]], _Final] = {}
        while running or (waiting and not fleet.stopped):
            for bench in fleet.idle()[: len(waiting)]:
                spare = max(clock.remaining - 2 * CLOSING_SECS - self._loading_secs(waiting), 0)
                share = _stake(waiting[0]) / sum(map(_stake, waiting))
                seconds = min(min(allowed, spare * lanes) * share, spare, _LONGEST_SECS)
                allowed -= seconds
                campaign = waiting.pop(0)
                jobs = {each: campaign.job(each.built) for each in campaign.finals.field if each.built}
                work = functools.partial(bench.compare, list(jobs.values()), seconds)
                running[fleet.start(bench, work, clock.remaining)] = _Final(campaign, list(jobs), bench)
            fleet.await_any()
            for future in [future for future in running if future.done()]:
                final = running.pop(future)
                try:
                    self._settle(final, fleet.collect(future))
                except DeviceLostError:
                    waiting.insert(0, final.campaign)
                except TrialError as error:
                    if not fleet.stopped:
                        name = final.campaign.search.task.name
                        self._notice(f"could not time the finalists of {name!r} again: {error}")

    @property
    def _lanes(self) -> int:
        return len(self._fleet.benches) or 1

    def _loading_secs(self, campaigns: Sequence[Campaign]) -> float:
        """What the shortest possible finals take."""

        def one(campaign: Campaign) -> float:
            field = campaign.finals.field
            builds = sum(finalist.built is None for finalist in field) * self.build_secs
            runs = 4 * sum(finalist.record.seconds for finalist in field)
            return builds + runs + 1.2 * len(field) * self.measure_secs[campaign]

        each, lanes = list(map(one, campaigns)), self._lanes
        # However the finals fall to the devices, the last starts before the others are shared out evenly.
        longest = max(each, default=0.0)
        return longest + (sum(each) - longest) / lanes

    def _rebuild(self, campaigns: Sequence[Campaign], leftovers: Sequence[Future[Any]]) -> None:
        """Build the finalists that come from stored records, and then leave the cores to timing."""
        stragglers = [build for build in leftovers if not build.cancel()]
        builds = {
            finalist: self._fleet.build(campaign.search.task, finalist.program)
            for campaign in campaigns
            for finalist in campaign.finals.field
            if finalist.built is None
        }
        for finalist, build in builds.items():
            with suppress(TrialError, ScheduleError):
                finalist.built, _ = build.result()
        self._fleet.workshop.close()
        wait(stragglers, _STRAGGLER_SECS)

    def _settle(self, final: _Final, times: Sequence[Times]) -> None:
        winner = final.campaign.finals.decide(final.finalists, times, final.bench.device)
        self._database.settle(final.campaign.described(winner), [each.record for each in final.finalists])


def _stake(campaign: Campaign) -> float:
    return campaign.search.weight * campaign.search.best.seconds
