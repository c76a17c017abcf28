"""`python -m fastops run script.py ARGS`: runs a script in eager mode."""

import argparse
import os
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command_line", nargs=argparse.REMAINDER, metavar="script.py ARGS")


def run(options: argparse.Namespace) -> None:
    """In a new interpreter, since a script may set torch's environment before it imports torch."""
    if not options.command_line:
        sys.exit("fastops run: name a script, as in `python -m fastops run train.py --epochs 3`")
    starter = str(Path(__file__).with_name("start_script.py"))
    flags = sys.orig_argv[1 : -len(sys.argv) - 1]  # those before `-m fastops`
    command = [sys.executable, *flags, starter, *options.command_line]
    os.execve(sys.executable, command, os.environ | {"FASTOPS_EAGER": "1"})
