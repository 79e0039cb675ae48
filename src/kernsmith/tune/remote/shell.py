"""Asks a device's shell what the device is, and has it receive, start and afterwards remove an agent."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from kernsmith.export.engine import Engine
from kernsmith.export.toolchain import linker_path
from kernsmith.targets.processors import FEATURES, KIB, MIB
from kernsmith.tune.remote.agent import Agent
from kernsmith.tune.remote.agent_code import agent_program
from kernsmith.tune.remote.connection import Connection
from kernsmith.tune.remote.url import shell_command
from kernsmith.tune.trials.errors import DeviceLostError

# A shell may read ahead, so each script is one command, and nothing follows it until it has answered. A login script
# may print anything first. Phones list their little cores first, and a tile that suits those suits all.
_SURVEY = """{
echo '<kernsmith>'; uname -s; uname -m
if [ -e /system/bin/linker64 ]; then echo android; else echo gnu; fi
for cache in /sys/devices/system/cpu/cpu0/cache/index*; do
  { read level <$cache/level && read kind <$cache/type && read size <$cache/size; } 2>/dev/null &&
  echo $level $kind $size
done
echo '</kernsmith>'
}
"""
# Drivers keep what they compile under these variables, and so it goes with the folder.
_START = """{{
folder=$(mktemp -d "${{TMPDIR:-{temporary}}}/kernsmith.XXXXXX") && cd "$folder" || exit
folder=$PWD
trap 'cd /; rm -rf "$folder"' EXIT
trap exit HUP INT PIPE TERM
echo '<ready>'
head -c {size} >agent && chmod 700 agent && TMPDIR=$folder XDG_CACHE_HOME=$folder ./agent
case $? in 126|127) echo "the agent needs 64-bit glibc or Android, and a TMPDIR that allows programs" >&2; esac
exit
}}
"""


class Survey(NamedTuple):
    triple: str
    cache_bytes: dict[int, int]  # By level.


@contextmanager
def agent_at(url: str, engine: Engine) -> Iterator[tuple[Agent, Survey]]:
    linker_path()
    with closing(Connection(shell_command(url))) as connection:
        survey = _survey(url, connection)
        program = agent_program(engine, survey.triple)
        temporary = "/data/local/tmp" if survey.triple.endswith("android") else "/tmp"
        connection.send(_START.format(temporary=temporary, size=len(program)).encode())
        connection.receive_until(b"<ready>\n")
        connection.send(program)
        yield Agent(connection, engine), survey


def _survey(url: str, connection: Connection) -> Survey:
    connection.send(_SURVEY.encode())
    connection.receive_until(b"<kernsmith>\n")
    answer = connection.receive_until(b"</kernsmith>\n").decode(errors="replace")
    found = re.match(rf"Linux\n({'|'.join(FEATURES)})\n(gnu|android)\n", answer)
    if found is None:
        kind = " ".join(answer.split()[:2])
        raise DeviceLostError(f"{url} is {kind!r}, and a device must be Linux or Android on {' or '.join(FEATURES)}")
    caches = re.findall(r"^(\d) (?:Data|Unified) ([1-9]\d*)([KM])$", answer, re.MULTILINE)
    sizes = {int(level): int(size) * {"K": KIB, "M": MIB}[unit] for level, size, unit in caches}
    return Survey(f"{found[1]}-unknown-linux-{found[2]}", sizes)
