import numpy as np
import pytest
from PIL import Image, ImageDraw

from georeason.data.boxes import hull, zoom
from georeason.remotezero.reward import CropReward, Verdict
from georeason.remotezero.segmenter import Segmenter
from georeason.support.errors import InputError

TANK, NEIGHBOUR = (40, 30, 90, 80), (105, 35, 155, 85)


@pytest.fixture(scope="module")
def segmenter():
    try:
        return Segmenter("facebook/sam2.1-hiera-tiny", 256)
    except InputError:
        pytest.skip("SAM 2 cannot be downloaded here")


@pytest.fixture(scope="module")
def scene():
    image = Image.new("RGB", (240, 160), "darkgreen")
    for box in (TANK, NEIGHBOUR):
        ImageDraw.Draw(image).ellipse(box, "white")
    return image


@pytest.mark.slow
def test_a_box_gives_its_objects_mask(segmenter, scene):
    [mask], true = segmenter.masks(scene, [TANK]), np.asarray(scene)[..., 0] > 200
    true[:, 100:] = False
    assert (mask & true).sum() / (mask | true).sum() > 0.85
    assert segmenter.masks(scene, []) == []


@pytest.mark.slow
def test_the_tight_reward_prefers_the_true_box_and_takes_any_other(segmenter, scene, tmp_path):
    scene.save(path := tmp_path / "a.png")
    reward = CropReward(lambda crops, _: [Verdict(0.9, 0.1)] * len(crops), None, fits=segmenter.fits)
    boxes = [TANK, zoom(TANK, 3), zoom(TANK, 0.5), (65, 30, 115, 80), hull(TANK, NEIGHBOUR)]
    boxes += [(0, 0, 240, 160), (5, 5, 6, 150), (-1e30, 0, 1e30, 9), (300, 0, 400, 9), (9, 9, 1, 1), None]
    true, *others = (parts.total for parts in reward.parts(boxes, [path] * len(boxes), ["a tank"] * len(boxes)))
    assert true > 0.4
    assert all(0 <= other < true / 2 for other in others)


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llava"}')
    with pytest.raises(InputError, match="model_type is llava"):
        Segmenter(str(tmp_path))
