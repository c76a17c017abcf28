"""Tools for users: `explain`, `compare`, and the commands of `python -m fastops`."""
