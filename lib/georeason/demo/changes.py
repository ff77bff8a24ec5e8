"""A generated change-detection task: two dates of one scene, and one object that only the second has."""

import random
from collections.abc import Mapping
from pathlib import Path

from georeason.data.examples import Example
from georeason.data.images import save_image
from georeason.data.labels import Split
from georeason.data.splits import generated_scene
from georeason.demo.scenes import LOOKS, draw_ground, draw_objects, draw_scene

LOOK_ALIKES = 4


def generate_changes(folder: Path | str, sizes: Mapping[Split, int]) -> list[Example]:
    """The new object is one of four alike, so the second image alone leaves a guess. The ground changes too."""
    examples, folder = [], Path(folder).expanduser().absolute()
    for split, number in ((split, number) for split, size in sizes.items() for number in range(size)):
        rng = random.Random(name := f"change-{split}-{number:05d}")
        after, labels = draw_scene([kind := rng.choice(list(LOOKS))] * LOOK_ALIKES, rng)
        new = labels.pop(rng.randrange(LOOK_ALIKES))
        dates = {"before": draw_objects(draw_ground(rng), labels), "after": after}
        first, second = (save_image(dates[date], folder / f"{name}-{date}.png", compress_level=1) for date in dates)
        examples.append(
            Example(
                id=name,
                image=second,
                earlier_images=(first,),
                task="grounding",
                split=split,
                query=f"the new {kind}",
                entities=[{"role": "subject", "box": new.box}],
                source=generated_scene(name),
            )
        )
    return examples
