"""The `zoo` command: it parses, calls the library and prints."""

import io
import sys
from collections.abc import Sequence

from zoo.cli import commands, hosts, parsing
from zoo.cli.flags import HostFlags
from zoo.cluster.local import run_as_hosts
from zoo.errors import ZooError


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path that the terminal cannot show must not end a run
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except (ZooError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        status = 130
    if launch := sys.modules.get("zoo.cluster.launch"):
        launch.leave_soon(status)
    return status


def _run(arguments: list[str]) -> int:
    command = parsing.parse(arguments)
    if not isinstance(command, HostFlags):
        return commands.run(command)
    processes, devices = hosts.simulated(command)
    if processes > 1 and devices:
        return run_as_hosts(arguments, processes, devices)
    with hosts.joined(command, devices):
        return commands.run(command)
