"""The `zoo` command: it parses, calls the library and prints."""

import io
import sys
from collections.abc import Sequence

from zoo.cli import commands, parsing
from zoo.errors import ZooError


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path that the terminal cannot show must not end a run
    try:
        return commands.run(parsing.parse(list(sys.argv[1:] if arguments is None else arguments)))
    except (ZooError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
