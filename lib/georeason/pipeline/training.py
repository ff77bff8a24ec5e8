"""From settings to a trainer's schedule, and from a trainer to a run's files."""

from importlib.util import find_spec

from peft import PeftModel

from georeason import team
from georeason.errors import InputError
from georeason.files import write_json
from georeason.pipeline.runs import Run
from georeason.settings import Settings
from georeason.train.loop import Schedule, TreeTrainer


def schedule_for(settings: Settings, prefix: str, steps: int, batch_size: int, rate: float | None = None) -> Schedule:
    if settings.report_to != "none" and not find_spec(settings.report_to):
        raise InputError(f"report_to={settings.report_to} needs that package. Run: pip install {settings.report_to}")
    own = {name: getattr(settings, f"{prefix}_{name}") for name in ("learning_rate", "warmup", "validations")}
    own["learning_rate"] = rate or own["learning_rate"]
    return Schedule(
        steps,
        batch_size,
        **own,
        **settings.named("optimizer", "weight_decay", "seed", "activation_checkpointing", "report_to"),
    )


def fit(run: Run, trainer: TreeTrainer) -> None:
    write_json(run.folder / "log.json", trainer.fit())
    save_adapter(run, trainer.model)


def save_adapter(run: Run, adapter: PeftModel) -> None:
    team.by_the_first(lambda: adapter.save_pretrained(run.adapter, save_embedding_layers=False))
