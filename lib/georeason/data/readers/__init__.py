"""Readers of data sets as they are distributed. docs/data.md gives each layout."""

from collections.abc import Callable
from pathlib import Path

from georeason.data.examples import Example
from georeason.data.labels import LabelledImage
from georeason.data.notes import Notes
from georeason.data.readers.box_lines import read_dota, read_yolo
from georeason.data.readers.box_table import read_csv
from georeason.data.readers.coco import read_coco
from georeason.data.readers.geojson import read_geojson
from georeason.data.readers.masked import read_earthreason, read_rrsis_d
from georeason.data.readers.nwpu import read_nwpu
from georeason.data.readers.rsvg import read_dior_rsvg, read_opt_rsvg, read_rsvg_hr
from georeason.data.readers.voc import read_voc

DETECTION: dict[str, Callable[[Path, Notes], list[LabelledImage]]] = {
    "nwpu": read_nwpu,
    "voc": read_voc,
    "coco": read_coco,
    "dota": read_dota,
    "yolo": read_yolo,
    "csv": read_csv,
    "geojson": read_geojson,
}
# Expressions with a box for their subject alone, in their official splits.
GROUNDING: dict[str, Callable[[Path, Notes], list[Example]]] = {
    "rsvg-hr": read_rsvg_hr,
    "dior-rsvg": read_dior_rsvg,
    "opt-rsvg": read_opt_rsvg,
}
# Queries that are answered by a mask.
MASKED: dict[str, Callable[[Path, Notes], list[Example]]] = {
    "earthreason": read_earthreason,
    "rrsis-d": read_rrsis_d,
}
