"""From settings to a trainer's schedule, and from a trainer to a run's files."""

from georeason.files import write_json
from georeason.pipeline.runs import Run
from georeason.settings import Settings
from georeason.train.loop import Schedule, TreeTrainer


def schedule_for(settings: Settings, prefix: str, steps: int, batch_size: int, rate: float | None = None) -> Schedule:
    own = {name: getattr(settings, f"{prefix}_{name}") for name in ("learning_rate", "warmup", "validations")}
    own["learning_rate"] = rate or own["learning_rate"]
    return Schedule(
        steps, batch_size, **own, **settings.named("optimizer", "weight_decay", "seed", "activation_checkpointing")
    )


def fit(run: Run, trainer: TreeTrainer) -> None:
    write_json(run.folder / "log.json", trainer.fit())
    trainer.model.save_pretrained(run.adapter, save_embedding_layers=False)
