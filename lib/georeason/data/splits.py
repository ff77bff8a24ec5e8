"""Splits by image content. A copy that was renamed, re-encoded or resized stays with its original."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np

from georeason.data.images import thumbnail
from georeason.files import file_digest
from georeason.progress import Progress

Split = Literal["train", "val", "test"]
TEST_SHARE, VALIDATION_SHARE = 0.2, 0.05
SIDE = 8  # of the grey thumbnails that are compared
SAME_WITHIN = 2.0  # grey levels, root mean square
BRIGHTNESS_WEIGHT = 0.2  # a coarse JPEG shifts all of a flat image by several levels
NEIGHBOURS = 16


def pictures(paths: Iterable[Path]) -> dict[Path, str]:
    """A name for the picture in each file: the least content digest among its copies.

    Two different, nearly blank images may get one name. That only puts them in one split.
    """
    files = list(dict.fromkeys(paths))
    if not files:
        return {}
    progress, digests, signatures = Progress("Comparing images", len(files)), [], np.empty((len(files), SIDE**2))
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        for row, (content, signature) in enumerate(pool.map(_describe, files)):
            digests.append(content)
            signatures[row] = signature
            progress.show(row + 1)
    groups, names = _groups(signatures), dict[int, str]()
    for group, content in zip(groups, digests, strict=True):
        names[group] = min(names.get(group, content), content)
    return {path: names[group] for path, group in zip(files, groups, strict=True)}


def split_pictures(names: Mapping[Path, str]) -> dict[Path, Split]:
    order = sorted(set(names.values()))  # sorting digests shuffles them
    test = max(1, round(TEST_SHARE * len(order)))
    held = test + max(1, round(VALIDATION_SHARE * (len(order) - test)))
    splits: dict[str, Split] = {
        name: "test" if rank < test else "val" if rank < held else "train" for rank, name in enumerate(order)
    }
    return {path: splits[name] for path, name in names.items()}


def _describe(path: Path) -> tuple[str, np.ndarray]:
    greys = thumbnail(path, SIDE).ravel()
    return file_digest(path), greys - (1 - BRIGHTNESS_WEIGHT) * greys.mean()


def _groups(signatures: np.ndarray) -> list[int]:
    """Connected groups of near signatures."""
    from scipy.sparse import coo_array, csgraph  # here, so that reading examples starts quickly
    from scipy.spatial import KDTree

    distinct, rows = np.unique(signatures, axis=0, return_inverse=True)
    # On its principal axes, the tree's first few cuts rule out nearly all pairs.
    turned = distinct @ np.linalg.eigh(distinct.T @ distinct)[1][:, ::-1]
    distances, others = KDTree(turned).query(turned, NEIGHBOURS, distance_upper_bound=SAME_WITHIN * SIDE)
    near = np.isfinite(distances)
    links = coo_array((np.ones(near.sum()), (near.nonzero()[0], others[near])), shape=(len(distinct),) * 2)
    return csgraph.connected_components(links, directed=False)[1][rows].tolist()
