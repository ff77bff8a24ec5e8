"""GeoJSON polygons over GeoTIFFs, with a feature for each object."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat

from georeason.data.geo import WGS84, Georeference
from georeason.data.images import is_tiff
from georeason.data.labels import LabelledImage
from georeason.data.notes import Notes
from georeason.data.readers.folders import Entry, Images, find_files, label_files, labelled, read_as
from georeason.errors import InputError

CLASS_NAMES = ("label", "class", "category", "class_name", "classname", "name")  # an earlier one wins
_Rings = Annotated[
    list[Annotated[list[Annotated[list[FiniteFloat], Field(min_length=2)]], Field(min_length=3)]], Field(min_length=1)
]


class _Polygon(BaseModel):
    type: Literal["Polygon"]
    coordinates: _Rings


class _MultiPolygon(BaseModel):
    type: Literal["MultiPolygon"]
    coordinates: Annotated[list[_Rings], Field(min_length=1)]


class _Feature(BaseModel):
    geometry: Annotated[_Polygon | _MultiPolygon, Field(discriminator="type")] | None
    properties: dict[str, Any] | None = None


class _Crs(BaseModel):
    properties: dict[Literal["name"], str]


class _Collection(BaseModel):
    features: list[_Feature]
    crs: _Crs | None = None  # not in RFC 7946, but QGIS writes it for a projected layer


def read_geojson(path: Path, notes: Notes) -> list[LabelledImage]:
    """A file labels the raster of its own name, or else the only raster near it."""
    images, entries = Images(path), dict[Path, list[Entry]]()
    for file in label_files(path, ".geojson"):
        raster = images.look_up(f"{file.stem}.tif", file)
        if not (raster and is_tiff(raster)):
            raster, *others = find_files(images.root, ".tif", ".tiff") or [Path(), Path()]
            if others:
                raise InputError(f"{file}: no GeoTIFF of that name is in or below {images.root}. Name the two alike.")
        entries.setdefault(raster, []).extend(_entries(file, Georeference.of(raster), notes))
    return [labelled(raster, listed, notes) for raster, listed in entries.items()]


def _entries(file: Path, where: Georeference, notes: Notes) -> list[Entry]:
    collection, entries = read_as(_Collection, file, "a GeoJSON FeatureCollection of polygons"), []
    crs = collection.crs.properties.get("name", WGS84) if collection.crs else WGS84
    for number, feature in enumerate(collection.features, 1):
        place, fields = f"{file}, feature {number}", {k.lower(): v for k, v in (feature.properties or {}).items()}
        if not feature.geometry:
            notes.drop("the feature has no geometry", place)
            continue
        category = next((str(fields[name]) for name in CLASS_NAMES if fields.get(name) is not None), None)
        if category is None:
            raise InputError(f"{place} has no class. Give it one of the properties {', '.join(CLASS_NAMES)}.")
        try:
            entries.append(Entry(place, category, where.box(feature.geometry.model_dump(), crs)))
        except InputError as error:
            raise InputError(f"{place} is not in {crs}, as the file implies. Export it as WGS 84.\n{error}") from None
    return entries
