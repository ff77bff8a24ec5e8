import random

import torch
from PIL import Image
from support import landscape

from georeason.backbones import wrap
from georeason.backbones.tiny import random_model
from georeason.data.boxes import centre, iou, scale
from georeason.data.examples import Example
from georeason.demo.locations import COORDINATES, add_location_tokens
from georeason.demo.pointing import train_tower


def test_a_taught_tower_writes_each_box_in_the_location_tokens_code(tmp_path):
    backbone = wrap(
        *random_model("idefics3", text={"hidden_size": 256}, vision={"hidden_size": 64, "intermediate_size": 256}), 16
    )
    rng, examples, images = random.Random(0), [], []
    for number in range(12):
        x, y, image = rng.randrange(60), rng.randrange(60), Image.new("RGB", (128, 128))
        image.paste(landscape((64, 64)), box := (x, y, x + 64, y + 64))
        image.save(path := tmp_path / f"{number}.png")
        examples.append(
            Example(id=str(number), image=path, split="train", query="it", entities=[{"role": "subject", "box": box}])
        )
        images.append(image)
    codes = add_location_tokens(backbone.model, backbone.tokenizer)
    seen = train_tower(backbone, examples, codes, layers=1, steps=120)
    rows = backbone.head.weight[torch.tensor([backbone.tokenizer.convert_tokens_to_ids(p) for p in COORDINATES])]
    for example, view in zip(examples, backbone.see(images), strict=True):
        torch.testing.assert_close(seen[example.image], view.features, atol=1e-4, rtol=1e-4)
        box = example.entities[0]["box"]
        column, row = (int(value // 32) for value in centre(box))
        read = (rows @ view.features[0, 4 * row + column]).argmax(-1).tolist()
        assert iou(scale(read, 128 / 31, 128 / 31), box) > 0.6
