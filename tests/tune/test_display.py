"""What tuning shows, off a terminal and in a notebook. The command line's tests cover a terminal."""

import sys
from dataclasses import replace

import pytest
from jupyter_client.manager import KernelManager
from pretend_tuning import PretendRunner, pretend_tune, transpose

from kernsmith.tune.progress import Progress, TaskProgress
from kernsmith.tune.trials.runner import Roof

HOSTILE = "<script>[bold]\x1b[2J"


def test_a_library_call_is_quiet(capfd):
    pretend_tune(max_trials_global=5)
    assert capfd.readouterr() == ("", "")


def test_off_a_terminal_there_are_plain_lines(capfd):
    runner = PretendRunner(lambda factors, _: 2.0 if factors == (8, 8, 8, 8) else 1.0)
    runner.roof = lambda size: Roof(1e12, 2 * 4 * 96**4 / 0.25)
    pretend_tune(transpose(96, HOSTILE), runner=runner, max_trials_global=20, seconds=600, progress=True)
    output, errors = capfd.readouterr()
    first, *middle, task, last = errors.splitlines()
    assert output == "" and "\x1b" not in errors and "\r" not in errors
    assert first == "1 task" and " s left  1 trial  model 2,000,000.0 -> 2,000,000.0 us" in middle[0]
    assert (
        task == r"  <script>[bold]\x1b[2J: 20 trials, 2,000,000.0 -> 1,000,000.0 us, 25% of the limit (out of budget)"
    )
    assert last.endswith(" s  20 trials  model 2,000,000.0 -> 1,000,000.0 us (2.00x)")


@pytest.mark.parametrize(
    ("limits", "left"),
    [
        ({"seconds": 60}, 48),
        ({"max_trials": 100}, 40),
        ({"max_trials": 100, "seconds": 20}, 8),
        ({"max_trials_per_task": 30}, 7.5),
        ({"max_trials": 100, "trials": 0}, None),
    ],
)
def test_the_time_left_is_that_of_the_nearest_limit(limits, left):
    """Twenty trials took ten seconds, and one of the two tasks is done."""
    searching = TaskProgress("a", 1, 0, 15, 0, None, None, None, "searching")
    tasks = searching, replace(searching, trials=5, state="exhausted")
    assert replace(Progress(12, None, 20, None, None, 0, 1, tasks, {"start-up": 2}), **limits).seconds_left == left


def test_a_notebook_tunes_and_gets_one_table_that_is_updated(tmp_path, monkeypatch):
    cell = f"""
import kernsmith as ks
x, k = ks.placeholder((64, 64)), ks.reduce_axis(64)
module = ks.function([x], [ks.compute((64, 64), lambda i, j: ks.sum(x[i, k] * x[k, j], axis=k), name={HOSTILE!r})])
ks.tune(module, max_trials_global=2, builder=ks.LocalBuilder(max_workers=1), progress=True);
"""
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager, messages = KernelManager(ip="127.0.0.1"), []
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(cell, timeout=300, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    shown, *updates = [message for message in messages if message["msg_type"] not in ("status", "execute_input")]
    assert shown["msg_type"] == "display_data"
    assert {message["msg_type"] for message in updates} == {"update_display_data"}
    page = updates[-1]["content"]["data"]["text/html"]
    assert "2 trials" in page and "Of limit" in page and r"&lt;script&gt;[bold]\x1b[2J" in page
