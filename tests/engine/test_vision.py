import shutil

import pytest
import torch
from support import noise, noise_examples, relative_error, tiny_backbone

from georeason.engine import VisionCache
from georeason.kernels import precision
from georeason.support.errors import InputError


def counting(backbone):
    seen, see = [], backbone.see
    backbone.see = lambda images: seen.extend(images) or see(images)
    return seen


def test_features_are_computed_once_per_content(backbone, tmp_path):
    seen, paths = counting(backbone), [example.image for example in noise_examples(tmp_path)]
    copy = tmp_path / "copy.png"
    shutil.copy(paths[0], copy)
    first = VisionCache(backbone, tmp_path / "cache").views([*paths, copy])
    again = VisionCache(backbone, tmp_path / "cache").views([*paths, copy])
    assert len(seen) == 3
    for a, b in zip(first, again, strict=True):
        assert torch.equal(a.features, b.features)
        assert torch.equal(a.positions, b.positions)
        assert (a.size, a.resized) == (b.size, b.resized)


def test_the_fast_paths_give_the_features_of_the_models_own_tower(backbone):
    images, modules = [noise((200, 200)), noise((90, 160), 1)], list(backbone.model.modules())
    for fast, plain in zip(VisionCache(backbone).encode(images), backbone.see(images), strict=True):
        torch.testing.assert_close(fast.features, plain.features, atol=1e-4, rtol=1e-4)
    assert list(backbone.model.modules()) == modules


def test_a_large_frozen_tower_takes_bf16_where_there_are_units_for_it(backbone, tmp_path, monkeypatch):
    def features():
        return VisionCache(backbone, tmp_path / "cache").views([path])[0].features

    noise((90, 160)).save(path := tmp_path / "a.png")
    monkeypatch.delenv(precision.FP32_VARIABLE)
    monkeypatch.setattr(precision, "BF16_UNITS", True)
    exact = features()  # the tower is small
    monkeypatch.setattr(precision, "LARGE_TOWER", 0)
    assert (rounded := features()).dtype == torch.float32
    assert 1e-4 < relative_error(rounded, exact) < 0.05
    monkeypatch.setenv(precision.FP32_VARIABLE, "1")
    assert torch.equal(features(), exact)


@pytest.mark.parametrize("change", ["content", "preprocessing", "weights", "damage"])
def test_nothing_stale_is_served(backbone, tmp_path, change):
    noise((200, 200)).save(path := tmp_path / "a.png")
    VisionCache(backbone, tmp_path / "cache").views([path])
    if change == "content":
        noise((200, 200), 1).save(path)
    elif change == "preprocessing":
        backbone.limit_image(4)
    elif change == "weights":
        backbone.tower_weights()[-1].add_(1)
    else:
        next((tmp_path / "cache").iterdir()).write_bytes(b"half")
    [cached], [fresh] = VisionCache(backbone, tmp_path / "cache").views([path]), VisionCache(backbone).views([path])
    assert torch.equal(cached.features, fresh.features)


def test_memory_and_disk_are_bounded(tmp_path):
    backbone = tiny_backbone("idefics3")
    seen, paths = counting(backbone), [example.image for example in noise_examples(tmp_path, 6)]
    room = 2.5 * 16 * 32 * 4 / 2**30  # for two images' features
    cache = VisionCache(backbone, memory_gib=room)
    cache.views(paths)
    cache.views(paths[-3:])
    assert len(seen) == 7
    VisionCache(backbone, tmp_path / "cache", disk_gib=room).views(paths)
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_an_image_that_the_processor_refuses_is_named(tmp_path):
    noise((900, 2)).save(sliver := tmp_path / "sliver.png")
    with pytest.raises(InputError, match=r"sliver\.png"):
        VisionCache(tiny_backbone("qwen3_vl")).views([noise_examples(tmp_path)[0].image, sliver])


def test_large_images_are_not_all_decoded_at_once(tmp_path, monkeypatch):
    cache, sizes = VisionCache(tiny_backbone("qwen3_vl")), []
    for number in range(5):
        noise((100, 100), number).save(tmp_path / f"{number}.png")
    encode = cache.encode
    monkeypatch.setattr("georeason.engine.vision.PIXELS_PER_PASS", 25_000)
    monkeypatch.setattr(cache, "encode", lambda images: sizes.append(len(images)) or encode(images))
    assert len(cache.views(sorted(tmp_path.glob("*.png")))) == 5
    assert sizes == [2, 1, 2]
