"""The `asyncnnfw` command."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext

from asyncnnfw import Error
from asyncnnfw._cli.arguments import parse
from asyncnnfw._cli.output import only_our_output, print_error


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        with only_our_output() if args.json else nullcontext():
            args.command(args)
            sys.stdout.flush()
    except BrokenPipeError:
        return 141  # The reader has what it wanted, as `head` does.
    except (Error, OSError, ImportError) as error:
        print_error(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
