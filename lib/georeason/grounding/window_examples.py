"""Unlabelled scenes, cut into the windows that `ground` would show a model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from georeason.data.examples import Example
from georeason.data.images import image_digest, open_scene, save_image
from georeason.data.north import north_turn
from georeason.data.turns import Turned
from georeason.grounding.calibration import PASSES
from georeason.grounding.options import Options
from georeason.grounding.windows import grid
from georeason.remotezero.contrastive import PER_PASS, ContrastiveVerifier
from georeason.support.batching import batches
from georeason.support.errors import InputError
from georeason.support.files import cache_folder, digest
from georeason.support.progress import track


def window_examples(
    examples: Sequence[Example], window: int, verifier: str = "", verifier_side: int | None = None
) -> list[Example]:
    """Each example's query about each window of its image. With a `verifier`, only those that seem to show it."""
    side = Options.checked({"window": window}).window or window
    if labelled := next((example for example in examples if example.entities or example.earlier_images), None):
        raise InputError(f"Example {labelled.id!r} has boxes or several images. Give those of gr.unlabelled_examples.")
    judge = ContrastiveVerifier(verifier, [e.query for e in examples], side=verifier_side) if verifier else None
    if not (found := [cut for example in track(examples, "Cutting windows") for cut in _cut(example, side, judge)]):
        raise InputError("No window seems to show what the queries ask for. Reword them, or leave the verifier out.")
    return found


def _cut(example: Example, side: int, verifier: ContrastiveVerifier | None) -> Iterator[Example]:
    """A window of one colour is passed over: it is nodata."""
    turn = north_turn(example.image)  # a world file beside the image can change it
    folder = Path(cache_folder(), "windows", digest(image_digest(example.image), example.rendering, side, turn)[:16])
    with open_scene(example.image, rendering=example.rendering) as scene:
        view = Turned(scene, turn)
        for boxes in batches(grid(view.size, side, overlap=0), PER_PASS):
            crops = {f"{box[0]}-{box[1]}": cut for box in boxes if (cut := view.crop(box)).getcolors(1) is None}
            if verifier and crops:
                verdicts = verifier(list(crops.values()), [example.query] * len(crops))
                crops = {name: crops[name] for name, v in zip(crops, verdicts, strict=True) if v.confidence >= PASSES}
            for name, pixels in crops.items():
                path = save_image(pixels, folder / f"{name}.png", compress_level=1)
                fields = {"id": f"{example.id}@{name}", "image": path, "source": example.scene, "rendering": {}}
                yield example.model_copy(update=fields)
