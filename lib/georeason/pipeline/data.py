"""The data stage: from the `data` setting to OUT/PROFILE/data/examples.jsonl."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from georeason.data.builders.examples import build_examples
from georeason.data.examples import Example, check_images, images_of, overlap, read_examples, with_validation
from georeason.data.notes import Notes
from georeason.data.readers import me_rsrg
from georeason.data.readers.releases import ME_RSRG
from georeason.demo.scenes import generate_examples
from georeason.pipeline import sources
from georeason.pipeline.annotation import AnnotationSteps, has_sources
from georeason.runs.content import files_content
from georeason.runs.splits import Data
from georeason.settings.combined import Settings
from georeason.settings.configs import DataConfig
from georeason.support.errors import InputError
from georeason.support.files import file_digest

# The EAR paper only rounds an image's sides to multiples of 28. This many tokens hold RSVG-HR's 1024 px so.
ME_RSRG_IMAGE_TOKENS = 37**2
PROMPT_TOKENS, BOX_TOKENS, CHARACTERS_PER_TOKEN = 512, 32, 3  # generous, since they only set limits


def prepare_data(settings: Settings, steps: AnnotationSteps | None = None) -> Data:
    """`steps` saves running again the annotation steps that a notebook has just run."""

    def source(config: DataConfig, images: Path, notes: Notes) -> sources.Source:
        annotation = (steps or AnnotationSteps(settings)) if has_sources(config) else None
        inputs, make = _source(config, images, notes, annotation)
        return inputs, partial(_with_validation, make)

    path = sources.data_stage(settings, "data", DataConfig.of(settings), source)
    data = Data.of(path, read_examples(path), settings)
    examples = data.train + data.val + data.test
    if unlabelled := next((e for e in examples if e.unlabelled), None):
        raise InputError(f"{settings.data}, example {unlabelled.id!r} has no boxes, which EAR needs. Try RemoteZero.")
    if shared := overlap(examples):
        print(shared)
    for name, split in {"train": data.train, "val": data.val, "test": data.test}.items():
        if not any(example.entities for example in split):
            origin = settings.data or path
            raise InputError(f"{origin} gives no {name} example with a target. Add more images to that split.")
    return data


def asked_as_released(settings: Settings, data: Data) -> Settings:
    """For ME-RSRG's examples: the set's own prompt and box spelling, the paper's image sizes, and room for both.

    What a params file or the user chose stays. A model with location tokens can write only our spelling.
    """
    requests = Counter(getattr(example, "request", "") for example in data.train)
    if "" in requests or settings.location_tokens or settings.made_here:
        return settings
    longest = max(len(e.think or "") // CHARACTERS_PER_TOKEN + BOX_TOKENS * len(e.entities) for e in data.train)
    wanted = {
        "instruction": requests.most_common(1)[0][0],
        "image_tokens": ME_RSRG_IMAGE_TOKENS,
        "max_new_tokens": max(settings.max_new_tokens, longest),
    }
    asked = settings.model_copy(update={k: v for k, v in wanted.items() if k not in settings.model_fields_set})
    return with_room(asked, asked.image_tokens, asked.max_new_tokens, data.train)


def with_room(
    settings: Settings, image_tokens: int, answer_tokens: int, examples: Sequence[Example], keep: Collection[str] = ()
) -> Settings:
    """Raise the length limits, but for those to `keep`, so that these examples' images and an answer fit."""
    room = image_tokens * max((len(e.all_images) for e in examples), default=1) + PROMPT_TOKENS + answer_tokens
    names = {"sft_max_length", "grpo_max_length"} - {*keep}
    return settings.model_copy(update={name: max(getattr(settings, name), room) for name in names})


def _with_validation(make: sources.Make) -> tuple[list[Example], str]:
    examples, name = make()
    return with_validation(examples), name


def _source(config: DataConfig, images: Path, notes: Notes, steps: AnnotationSteps | None) -> sources.Source:
    given, released = Path(config.data), sources.uses(config, ME_RSRG)
    if (absent := config.absent_share) and (released or steps or sources.is_examples_file(config)):
        raise InputError(
            f"absent_share needs every object's label, which {config.data or ME_RSRG.name} lacks. See docs/imagery.md."
        )
    if released:
        return sources.released(config, ME_RSRG, me_rsrg.read_named, notes)
    if steps:

        def finish() -> tuple[Sequence[Example], str]:
            examples, account = steps.finish()
            notes.extend(account)
            return examples, given.name

        return steps.inputs(), finish
    if sources.is_generated(config):
        reasoned = round(config.reasoning_share * config.train_examples)
        return sources.generated(lambda: generate_examples(images, config.split_sizes, reasoned, absent_share=absent))
    if sources.is_nwpu(config):
        nwpu = sources.labelled_nwpu(config, notes)
        sizes = config.chips, config.held_out_chips, config.reasoning_share, absent
        return nwpu.inputs, lambda: (build_examples(nwpu.images, images, *sizes, notes=notes), nwpu.name)
    if not sources.is_examples_file(config):
        raise InputError(
            f"DATA={given} holds neither ME-RSRG nor NWPU VHR-10. {sources.CHOICES} "
            "For another format, make an examples file with `georeason data`."
        )
    check_images(examples := read_examples(given), given)
    inputs = {"content": file_digest(given), "images": files_content(images_of(examples))}
    return inputs, lambda: (examples, given.name)
