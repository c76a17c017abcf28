"""The command `python -m fastops`, with its subcommands `bench`, `info` and `run`."""

import argparse

from ._tools import demo, info, run
from ._tools.bench import cli


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m fastops", description="With no command, shows fastops at work on a small model."
    )
    commands = parser.add_subparsers(dest="command")
    cli.add_arguments(commands.add_parser("bench", help="time the operators against stock torch"))
    commands.add_parser("info", help="print what a bug report needs")
    run.add_arguments(commands.add_parser("run", help="run a script in eager mode"))
    options = parser.parse_args()
    if options.command == "bench":
        cli.run(options)
    elif options.command == "info":
        info.run()
    elif options.command == "run":
        run.run(options)
    else:
        demo.run()


if __name__ == "__main__":
    main()
