"""Opening an image as 8-bit RGB.

The rule for boxes: they refer to the image as a viewer shows it, after its EXIF rotation.
"""

import warnings
from pathlib import Path

import numpy as np
import rasterio
from PIL import ExifTags, Image, ImageOps

from georeason.errors import InputError

MAX_PIXELS = 12_000**2
STRETCH_PERCENTILES = (2, 98)


def open_image(path: Path) -> Image.Image:
    width, height = image_size(path)
    if width * height > MAX_PIXELS:
        raise InputError(f"{path} is {width} x {height}, over the limit of {MAX_PIXELS:,} pixels. Tile it.")
    try:
        if _is_tiff(path):
            with _open_raster(path) as raster:
                if raster.dtypes[0] != "uint8":
                    return _stretch(raster.read([1, 2, 3] if raster.count >= 3 else [1] * 3, masked=True))
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            return _stretch(np.ma.stack([np.asarray(upright)] * 3))
        return upright.convert("RGB")
    except OSError as error:
        raise _unreadable(path, error) from None


def image_size(path: Path) -> tuple[int, int]:
    """Width and height of what `open_image` returns."""
    try:
        if _is_tiff(path):
            with _open_raster(path) as raster:
                if raster.dtypes[0] != "uint8":
                    return raster.width, raster.height
        with Image.open(path) as image:
            # Pillow reports a TIFF's size upright already.
            on_its_side = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            return (image.height, image.width) if on_its_side else image.size
    except (OSError, Image.DecompressionBombError) as error:
        raise _unreadable(path, error) from None


def thumbnail(path: Path, side: int) -> np.ndarray:
    """Grey levels `[side, side]`. A JPEG is decoded at a fraction of its size, which is several times faster."""
    size, smooth = (side, side), Image.Resampling.BILINEAR
    if path.suffix.lower() not in (".jpg", ".jpeg"):
        return np.asarray(open_image(path).resize(size, smooth).convert("L"), dtype=float)
    try:
        with Image.open(path) as image:
            _, extent = image.draft("RGB", (8 * side, 8 * side)) or (None, None)
            small = ImageOps.exif_transpose(image.convert("RGB").resize(size, smooth, extent))
    except (OSError, Image.DecompressionBombError) as error:
        raise _unreadable(path, error) from None
    return np.asarray(small.convert("L"), dtype=float)


def _is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def _open_raster(path: Path) -> rasterio.DatasetReader:
    with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
        return rasterio.open(path, driver="GTiff")


def _stretch(bands: np.ma.MaskedArray) -> Image.Image:
    """Map deep pixels `[3, height, width]` onto 0..255, one scale for all bands, leaving nodata black."""
    bands = np.ma.masked_invalid(bands.astype(np.float32))
    low, high = np.percentile(bands.compressed(), STRETCH_PERCENTILES) if bands.count() else (0, 1)
    shades = ((bands - low) / (high - low or 1)).clip(0, 1).filled(0)
    return Image.fromarray((shades * 255).round().astype(np.uint8).transpose(1, 2, 0))


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} cannot be read as an image ({error}). Replace it, or remove its examples.")
