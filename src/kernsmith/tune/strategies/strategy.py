"""The interface of search strategies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from kernsmith.tune.search.point import Point
from kernsmith.tune.search.state import Search


class Strategy(ABC):
    @abstractmethod
    def propose(self, search: Search) -> Iterator[Point]:
        """Yield the points to try for one task. It is called once for each task, after the default was measured.

        A few points are taken at a time, and their results appear in `search` later. Invalid points and duplicates are
        dropped without a trial. A value that is not on offer stands for the nearest that is. Returning ends the search.
        """
