"""The rules. Each is the `RULE` of the file with its name; other files begin with an underscore.

Going by files, the rules can be named and switched without importing Inductor.
"""

from pathlib import Path

_FOLDER = Path(__file__).parent

MODULES = {
    path.stem: ".".join((__name__, *path.relative_to(_FOLDER).with_suffix("").parts))
    for path in _FOLDER.rglob("[a-z]*.py")
}
RULE_NAMES = tuple(sorted(MODULES))
