import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image

from georeason.data.images import image_size, open_image


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_boxes_refer_to_the_upright_image(tmp_path, suffix):
    image, exif = Image.new("RGB", (80, 40)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[ExifTags.Base.Orientation] = 6  # viewers turn it clockwise
    image.save(path := tmp_path / f"a.{suffix}", exif=exif)
    upright = open_image(path)
    assert upright.size == image_size(path) == (40, 80)
    assert upright.convert("L").point(lambda value: value > 128).getbbox() == (24, 0, 40, 16)


@pytest.mark.parametrize(
    ("dtype", "bands", "nodata"), [("uint16", 4, 65535), ("float32", 1, -9999), ("float32", 3, np.nan)]
)
def test_deep_rasters_are_stretched_without_their_nodata(tmp_path, dtype, bands, nodata):
    pixels = np.tile(np.linspace(1000, 2000, 101), (bands, 20, 1))
    pixels[:, :5] = nodata
    layout = {"width": 101, "height": 20, "count": bands, "transform": rasterio.Affine.scale(2)}
    with rasterio.open(path := tmp_path / "a.TIF", "w", driver="GTiff", dtype=dtype, nodata=nodata, **layout) as raster:
        raster.write(pixels.astype(dtype))
    shades = np.asarray(open_image(path))
    assert image_size(path) == (101, 20)
    assert shades[10, [0, 50, 100], 0].tolist() == pytest.approx([0, 128, 255], abs=1)
    assert not shades[:5].any()
