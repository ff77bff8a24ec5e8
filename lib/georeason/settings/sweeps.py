"""A sweep: several values for some settings, and a variant's name for each combination."""

import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import product

from georeason.support.errors import InputError
from georeason.support.files import digest

Sweep = Mapping[str, Sequence[str]]  # each setting's values, as they were typed
IN_FOLDER_NAMES = ("profile", "out", "backbone", "seed", "ablation", "variant")  # so they need no variant
FORM = "Write it as grpo_learning_rate=1e-5,3e-5, with quotes around a value that holds a comma or a space."


def read_sweep(text: str) -> Sweep:
    """From `name=a,b other=c,d`."""
    words = shlex.shlex(text, posix=True)
    words.whitespace, words.whitespace_split, words.commenters = ", \t\n", True, ""
    sweep, name = dict[str, list[str]](), ""
    try:
        for word in words:
            if named := re.fullmatch(r"(\w+)=(.*)", word, re.DOTALL):
                name, word = named.groups()
            sweep.setdefault(name, []).append(word)
    except ValueError as error:
        raise InputError(f"The sweep {text!r} cannot be read: {str(error).lower()}. {FORM}") from None
    if "" in sweep or any(len(set(values)) < 2 for values in sweep.values()):
        raise InputError(f"The sweep {text!r} needs a name, and two values or more, for each setting. {FORM}")
    return {name: list(dict.fromkeys(values)) for name, values in sweep.items()}


def points(sweep: Sweep, variant: str = "") -> list[dict[str, str]]:
    """Every combination, with a `variant` that names it after the user's own. An empty sweep has one, of nothing."""
    found = [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]
    for point in found:
        if names := [f"{name}-{_in_a_name(value)}" for name, value in point.items() if name not in IN_FOLDER_NAMES]:
            point["variant"] = "-".join(filter(None, [point.get("variant", variant), *names]))
    return found


def _in_a_name(value: str) -> str:
    return value if re.fullmatch(r"[A-Za-z0-9_.-]{1,24}", value) else digest(value)[:8]
