import argparse

from . import _demo
from ._bench import cli


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m fastops", description="With no command, shows fastops at work on a small model."
    )
    commands = parser.add_subparsers(dest="command")
    cli.add_arguments(commands.add_parser("bench", help="time the operators against stock torch"))
    options = parser.parse_args()
    if options.command == "bench":
        cli.run(options)
    else:
        _demo.run()


if __name__ == "__main__":
    main()
