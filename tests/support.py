"""Tiny models and examples, and the plain per-sequence computations that the engine is held against."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch
from PIL import Image
from rasterio import Affine

from georeason.backbones import loading, wrap
from georeason.backbones.tiny import random_model
from georeason.data.examples import Example
from georeason.data.geo import WGS84, Georeference
from georeason.data.labels import Label
from georeason.engine import Branch
from georeason.geosolver.tasks.problems import Problem

FAMILIES = list(loading.FAMILIES)
SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs copies of the public data in ../shared/data")
KEY = "sk-test-0123456789"
SIZES = [(130, 70), (64, 150), (97, 97)]
PAIR = [{"role": "subject", "box": (5, 5, 30, 30)}, {"role": "object", "box": (35, 30, 60, 60)}]


def tiny_backbone(family, image_tokens=16, frame=None, **text):
    """Large weights, so that a wrong position or mask moves the result far more than rounding does."""
    return wrap(*random_model(family, text={"initializer_range": 0.2} | text), image_tokens, frame)


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def landscape(size, seed=0):
    """Noise with large patches: plain noise shrinks to the same grey, and so is one picture."""
    return Image.blend(noise((6, 6), seed).resize(size, Image.Resampling.BICUBIC), noise(size, seed), 0.2)


def noise_examples(folder, count=3, split="train"):
    examples = []
    for number in range(count):
        landscape(SIZES[number % len(SIZES)], number).save(path := folder / f"{split}{number}.png")
        query = "the ship" + " far" * number
        examples.append(Example(id=path.stem, image=path, split=split, query=query, entities=PAIR, think="look"))
    return examples


def noise_problems(folder, count):
    fields = {"entities": PAIR[:1], "evidence": [Label("ship", PAIR[0]["box"])], "think": None}
    return [Problem(**dict(example) | fields) for example in noise_examples(folder, count)]


def plain_inputs(backbone, image, node):
    """The model's ordinary inputs for the one sequence that ends at `node`."""
    tree = node.tree
    ids = torch.tensor([[*tree.prefix, *tree.view.tokens.tolist(), *Branch(tree.root, node).tokens]])
    inputs = {**backbone.process([image], [backbone.processor.image_token]), "input_ids": ids}
    inputs["attention_mask"] = torch.ones_like(ids)
    for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[name] = (ids == backbone.model.config.image_token_id).int()
    return inputs


def plain_distributions(backbone, image, branch, temperature=1.0):
    count = len(branch.nodes)
    logits = backbone.model(**plain_inputs(backbone, image, branch.leaf)).logits[0, -count - 1 : -1]
    return (logits / temperature).index_fill(1, backbone.masked_tokens, -torch.inf).log_softmax(-1)


def plain_logprobs(backbone, image, branch, temperature=1.0):
    return plain_distributions(backbone, image, branch, temperature)[range(len(branch.nodes)), branch.tokens]


def randomise_adapter(adapter, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in adapter.named_parameters():
        if "lora_B" in name and weight.requires_grad:
            weight.data.normal_(std=0.05, generator=generator)


def gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def write_nwpu(root, count, names=("positive image set", "ground truth")):
    """Images with two ships and a bridge, in NWPU VHR-10's layout."""
    images, truths = (root / name for name in names)
    images.mkdir(parents=True)
    truths.mkdir()
    for number in range(1, count + 1):
        landscape((200, 160), number).save(images / f"{number:03d}.jpg")
        (truths / f"{number:03d}.txt").write_text("(10,20),(40,50),2\n(60,70),(90,100),2\n(110,70),(150,110),9\n")


TRANSFORMS = {
    "utm": ("EPSG:32633", Affine(0.5, 0, 500000, 0, -0.5, 4649776)),
    "geographic": ("EPSG:4326", Affine(1e-5, 0, -122.4, 0, -1e-5, 37.8)),
    "rotated": ("EPSG:32633", Affine.translation(400000, 4649776) @ Affine.rotation(31) @ Affine.scale(2, -2)),
    "south_up": ("EPSG:3857", Affine(3, 0, 1e6, 0, 3, -4e6)),
}


def write_raster(path, bands, kind="utm", **changes):
    count, height, width = bands.shape
    layout = dict(zip(("crs", "transform"), TRANSFORMS[kind], strict=True)) | {"driver": "GTiff"} | changes
    with rasterio.open(path, "w", width=width, height=height, count=count, dtype=bands.dtype, **layout) as raster:
        raster.write(bands)
    return path


def pixel_box(raster, geometry):
    """The smallest box in the raster's pixels that holds a GeoJSON geometry."""
    bounds = Georeference.of(raster).in_pixels(shapely.geometry.shape(geometry), WGS84).bounds
    return tuple(round(edge, 2) for edge in bounds)
