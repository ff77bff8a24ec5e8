"""Whether two runs were made alike, and so may share a table."""

from typing import Any

from georeason.runs.folders import Run, differing_inputs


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
        return ["code"] * (ours != theirs)
    return ["code"] * any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys())
