"""Search strategies. They see only decisions, so each works on every space and target."""

from kernsmith.tune.strategies.descent import Descent
from kernsmith.tune.strategies.evolutionary import Evolutionary
from kernsmith.tune.strategies.neighbours import Annealing, QLearning
from kernsmith.tune.strategies.replay import ReplayFunc, ReplayTrace
from kernsmith.tune.strategies.strategy import Strategy

BY_NAME: dict[str, type[Strategy]] = {
    "auto": Evolutionary,
    "evolutionary": Evolutionary,
    "replay-trace": ReplayTrace,
    "replay-func": ReplayFunc,
    "annealing": Annealing,
    "q-learning": QLearning,
    "descent": Descent,
}

__all__ = ["BY_NAME", "Annealing", "Descent", "Evolutionary", "QLearning", "ReplayFunc", "ReplayTrace", "Strategy"]
