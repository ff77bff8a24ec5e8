"""Whether runs were made alike, and so may share a table; and what differs between them."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from georeason.runs.folders import Run, default_settings, differing_inputs
from georeason.settings import Settings
from georeason.settings.configs import Machine

LONGEST = 32  # characters of a value that is shown as it is
# These choose a folder, a check or a speed, or follow from the backbone.
NO_CAUSE = {
    *Machine.model_fields.keys() - {"profile"},
    *("variant", "ablation", "keep_stale", "redo_stale", "check_first", "solver_ablations"),
    *("checkpoint", "family", "reported_as", "weights_gib", "gpu_gib"),
}
# What to call the inputs that are not settings. Those with one name count together.
CALLED = {
    **dict.fromkeys(("checkpoint", "weights", "model_files", "revision", "model"), "base model"),
    **dict.fromkeys(("data", "rendering"), "examples"),
    **dict.fromkeys(("sft", "start", "previous", "taught_with", "generator"), "earlier run"),
    **dict.fromkeys(("rewards", "method_parts", "no_fingerprint"), "own method"),
    "prm": "reward model",
}


def alike(a: Run, b: Run, *free: str) -> bool:
    return not unlike(a, b, *free)


def unlike(a: Run, b: Run, *free: str) -> list[str]:
    """The inputs in which two runs differ, but for these, and `code` if that does."""
    inputs = differing_inputs(compared_inputs(a), compared_inputs(b))
    return [name for name in inputs if name not in free] + other_code(a.code, b.code)


def compared_inputs(run: Run) -> dict[str, Any]:
    """Version 0.4 listed these three for a GRPO run only if it had no cold start."""
    if run.code is None and run.folder.name.startswith("ear"):
        return {name: run.record["settings"][name] for name in ("cold_start", "lora_rank", "lora_alpha")} | run.inputs
    return run.inputs


def other_code(ours: dict[str, str] | None, theirs: dict[str, str] | None) -> list[str]:
    """`code`, if a function that both have differs."""
    if ours is None or theirs is None:
        return ["code"] if ours != theirs else []
    return ["code"] if any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys()) else []


def what_differs(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each run's value of all that the runs disagree on: a letter for what is too long, and nothing where it has none.

    If they come from different earlier stages, the settings that a profile gave those stages are listed too.
    """
    settings, others = zip(*map(_made_from, runs), strict=True)
    upstream = _disagreed(others)
    if upstream.keys() - {"own method"}:
        settings = tuple(_given(run) | own for run, own in zip(runs, settings, strict=True))
    found = {name: _as_text(values) for name, values in _disagreed(settings).items()}
    found |= {name: _as_letters(values) for name, values in upstream.items()}
    if any(other_code(run.code, other.code) for run in runs for other in runs):
        found["code"] = _as_letters([run.code or {} for run in runs])
    return found


def _made_from(run: Run) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its inputs that are settings, with the default of any that did not exist yet; and its other inputs."""
    known = run.record["settings"]
    settings = {name: value for name, value in default_settings().items() if name not in known}
    others: dict[str, Any] = {"own method": {}}
    for name, value in run.inputs.items():
        if name in Settings.model_fields and name not in CALLED:
            settings[name] = value
        elif name != "checkpoint" or not run.inputs.get("weights"):  # a folder counts by its content, not its path
            others.setdefault(CALLED.get(name, name), {})[name] = value
    return settings, others


def _given(run: Run) -> dict[str, Any]:
    settings = run.record["settings"]
    return {name: value for name, value in settings.items() if name not in NO_CAUSE and settings["profile"]}


def _disagreed(runs: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """`...` stands for the value of a run that has none, which disagrees with nothing."""
    values = {name: [run.get(name, ...) for run in runs] for name in sorted({name for run in runs for name in run})}
    had = {name: [value for value in each if value is not ...] for name, each in values.items()}
    return {name: each for name, each in values.items() if any(value != had[name][0] for value in had[name])}


def _as_text(values: Sequence[Any]) -> list[str]:
    texts = ["" if value is ... else "unset" if value in (None, "") else str(value) for value in values]
    return texts if max(map(len, texts)) <= LONGEST else _as_letters(values)


def _as_letters(values: Sequence[Any]) -> list[str]:
    """Equal values get the same letter."""
    kinds = [value for place, value in enumerate(values) if value is not ... and values.index(value) == place]
    names = ascii_uppercase if len(kinds) <= len(ascii_uppercase) else [f"#{n + 1}" for n in range(len(kinds))]
    return ["" if value is ... else names[kinds.index(value)] for value in values]
