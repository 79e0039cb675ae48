"""How much a finalist must gain, and how surely, to take the default's place."""

import pytest
from pretend_tuning import PretendRunner, layers, pretend_tune

import kernsmith as ks

SMALL_CACHES = {"cpu": {"l2_bytes": 1 << 18, "l3_bytes": 1 << 19}, "arm/mali": {"l2_bytes": 1 << 19}}


class Final(PretendRunner):
    """The default takes a millisecond in each round of the final, and its one challenger these shares of that."""

    def __init__(self, shares):
        super().__init__(lambda *_: 1e-3)
        self.shares = shares

    def compare(self, jobs, seconds):
        self.finals.append(jobs)
        return [(1e-3,) * len(self.shares), tuple(1e-3 * share for share in self.shares)]


def challenger_wins(shares, width=64, target="cpu"):
    runner = Final(shares)
    target = ks.Target(target, **SMALL_CACHES[target])
    database, _ = pretend_tune(layers(width, 3), target, runner=runner, max_trials_per_task=2)
    assert [len(jobs) for jobs in runner.finals] == [2]
    (winner,) = database.best_records()
    return winner.point != ()


@pytest.mark.parametrize(
    ("target", "width", "share", "wins"),
    [
        ("cpu", 64, 0.995, False),
        ("cpu", 64, 0.985, True),
        # These weights overflow the cache.
        ("cpu", 256, 0.955, False),
        ("cpu", 256, 0.945, True),
        ("arm/mali", 256, 0.985, True),
    ],
)
def test_a_winner_gains_one_percent_or_five_in_a_large_model_on_a_processor(target, width, share, wins):
    assert challenger_wins([share] * 3, width, target) == wins


@pytest.mark.parametrize(("repeats", "wins"), [(1, False), (4, False), (5, True)])
def test_a_gain_must_stand_clear_of_the_scatter_of_its_rounds(repeats, wins):
    # A median deviation of 0.05 is a standard one of 0.074, and a median's standard error is 1.25 times a mean's.
    # Twice that falls below the 0.04 between the median and the margin at 22 rounds.
    assert challenger_wins([0.85, 0.9, 0.95, 1.0, 1.05] * repeats) == wins


def test_a_few_fast_rounds_do_not_win():
    assert not challenger_wins([0.5, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0])
