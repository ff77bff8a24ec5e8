"""Opening an image as 8-bit RGB: whole, or as a scene that is read in parts.

The rule for boxes: they refer to the image as a viewer shows it, after its EXIF rotation.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from georeason.boxes import whole
from georeason.data.rasters import Raster, as_rgb, stretched, value_range
from georeason.errors import InputError, unreadable

MAX_PIXELS = 12_000**2  # of what is read whole
MAX_SCENE_SIDE = 200_000
Scene = Image.Image | Raster


def open_scene(path: Path, bands: Sequence[int] = ()) -> Scene:
    """For a `with` block. A GeoTIFF stays on disk; any other image is read whole."""
    if raster := _raster(path, bands):
        if max(raster.size) > MAX_SCENE_SIDE:
            raise InputError(f"{path} is {raster.size[0]} x {raster.size[1]}, over {MAX_SCENE_SIDE:,} a side. Cut it.")
        return raster
    if bands:
        raise InputError(f"{path} is not a TIFF, and so has no bands to choose. Leave them out.")
    with _opened(path) as image:
        upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(("I", "F")):
        band = np.asarray(upright)[None]
        return as_rgb(stretched(band, *value_range(band)))
    return upright.convert("RGB")


def open_image(path: Path) -> Image.Image:
    if isinstance(scene := open_scene(path), Image.Image):
        return scene
    with scene:
        _check_size(path, scene.size)
        return scene.crop(whole(scene.size))


def image_size(path: Path) -> tuple[int, int]:
    """Width and height of what `open_scene` returns."""
    if raster := _raster(path):
        with raster:
            return raster.size
    with _opened(path) as image:
        # Pillow reports a TIFF's size upright already.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return (image.height, image.width) if turned else image.size


def thumbnail(path: Path, side: int) -> np.ndarray:
    """Grey levels `[side, side]`. A JPEG is decoded at a fraction of its size, which is several times faster."""
    size, smooth = (side, side), Image.Resampling.BILINEAR
    if path.suffix.lower() in (".jpg", ".jpeg"):
        with _opened(path) as image:
            _, extent = image.draft("RGB", (8 * side, 8 * side)) or (None, None)
            small = ImageOps.exif_transpose(image.convert("RGB").resize(size, smooth, extent))
    else:
        with open_scene(path) as scene:
            fits = scene.size[0] * scene.size[1] <= MAX_PIXELS
            small = (scene.crop(whole(scene.size)) if fits else scene.resize((1024, 1024))).resize(size, smooth)
    return np.asarray(small.convert("L"), dtype=float)


def is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def _raster(path: Path, bands: Sequence[int] = ()) -> Raster | None:
    """None for what Pillow reads. That includes a TIFF that is a plain photograph, since GDAL ignores its rotation."""
    if not is_tiff(path):
        return None
    file = (raster := Raster(path, bands)).file
    plain = file.dtypes[0] == "uint8" and file.count in (1, 3) and not file.crs and file.transform.is_identity
    if bands or not plain or file.width * file.height > MAX_PIXELS:
        return raster
    file.close()
    return None


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as image,
        ):
            _check_size(path, image.size)
            yield image
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except (OSError, SyntaxError) as error:  # the second is Pillow's for a broken PNG chunk
        raise unreadable(path, error) from None


def _check_size(path: Path, size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _too_large(path)


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} has over {MAX_PIXELS:,} pixels, the limit for reading an image whole. "
        "A GeoTIFF of that size can be searched by `georeason ground`, or cut by `georeason data --chips`."
    )
