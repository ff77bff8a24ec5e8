"""The vision-feature cache. While the tower is frozen, an image needs it once."""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from georeason.backbones import Backbone, View
from georeason.data.images import image_size, open_image
from georeason.kernels.flash import flash_tower
from georeason.kernels.lean import lean_tower
from georeason.kernels.patches import patch_products
from georeason.kernels.precision import tower_in_bf16, tower_precision
from georeason.support.errors import InputError
from georeason.support.files import digest, file_digest, replacing

FORMAT = 3  # of an entry, and of how an image file is read
GIB = 2**30
TOKENS_PER_PASS, GPU_TOKENS_PER_PASS = 512, 8192
PIXELS_PER_PASS = 2**25  # of the originals, which are all decoded before they are scaled down


def see(backbone: Backbone, images: Sequence[Image.Image]) -> list[View]:
    """`Backbone.see`, with the tower's fast paths."""
    with flash_tower(backbone), patch_products(backbone), lean_tower(backbone), tower_precision(backbone):
        views = backbone.see(images)
    return [replace(view, features=view.features.to(backbone.head.weight.dtype)) for view in views]


def features_of(backbone: Backbone, views: Iterable[View]) -> list[Tensor]:
    """Those that a view holds, or else what the tower gives with its present weights, and with any gradients."""

    def computed(view: View) -> Tensor:
        with flash_tower(backbone), patch_products(backbone):
            return torch.cat([backbone.features(inputs)[0] for inputs in view.pixels], dim=1)

    return [computed(view) if view.pixels else view.features for view in views]


class VisionCache:
    """Views by image content, preprocessing and tower weights: in memory, and in `folder` if one is given.

    Memory drops the least recently used. A full folder takes no more, since epochs come round
    in turn and dropping old entries would miss every time.
    """

    def __init__(
        self, backbone: Backbone, folder: Path | None = None, memory_gib: float = 2, disk_gib: float = 20
    ) -> None:
        self.backbone, self.folder = backbone, folder
        self._memory: OrderedDict[str, View] = OrderedDict()
        self._memory_left = memory_gib * GIB
        self._disk_left = disk_gib * GIB - (sum(p.stat().st_size for p in folder.glob("[!.]*")) if folder else 0)
        tower = hashlib.sha256()
        for weight in backbone.tower_weights():
            tower.update(weight.detach().cpu().contiguous().view(torch.uint8).numpy().data)
        tower.update(b"bf16" if tower_in_bf16(backbone) else b"")
        processor = backbone.processor
        self._origin = digest(FORMAT, tower.hexdigest(), processor.image_processor.to_dict(), processor.image_token_id)

    def depend_on(self, code: object) -> None:
        """Keep apart the entries that other code has made."""
        self._origin = digest(self._origin, code)

    def keep_only(self, memory_gib: float) -> None:
        """For images that are seen once: nothing on disk, and little in memory."""
        self.folder, self._memory, self._memory_left = None, OrderedDict(), memory_gib * GIB

    @torch.no_grad()
    def encode(self, images: Sequence[Image.Image]) -> list[View]:
        """Past the cache. The features are copies, because a slice would keep its whole batch alive."""
        return [replace(view, features=view.features.to("cpu", copy=True)) for view in see(self.backbone, images)]

    def views(self, paths: Sequence[Path]) -> list[View]:
        if self.backbone.tower_varies:
            unseen = {path: self._read([path], self._unseen)[0] for path in dict.fromkeys(paths)}
            return [unseen[path] for path in paths]
        keys = {path: self._key(path) for path in dict.fromkeys(paths)}
        found = {key: view for key in keys.values() if (view := self._memory.get(key) or self._load(key))}
        missing = iter({key: path for path, key in keys.items() if key not in found}.items())
        tokens = GPU_TOKENS_PER_PASS if self.backbone.head.weight.is_cuda else TOKENS_PER_PASS
        while batch := dict(islice(missing, max(1, tokens // self.backbone.image_tokens))):
            for key, view in zip(batch, self._read(list(batch.values()), self.encode), strict=True):
                found[key] = view
                self._store(key, view)
        for key, view in found.items():
            self._remember(key, view)
        return [found[keys[path]] for path in paths]

    def joined_views(self, prompts: Sequence[Sequence[Path]]) -> list[View]:
        """One view of each prompt's images, which are cached one by one."""

        def join(earlier: View, view: View) -> View:
            return view.after(earlier, self.backbone.between_images)

        views = iter(self.views([path for paths in prompts for path in paths]))
        return [reduce(join, islice(views, len(paths))) for paths in prompts]

    def store(self, path: Path, features: Tensor) -> None:
        """Put on disk what this tower is known to give for an image."""
        self._store(self._key(path), replace(self.backbone.unseen(open_image(path)), features=features))

    def _key(self, path: Path) -> str:
        return digest(self._origin, file_digest(path))

    def _unseen(self, images: Sequence[Image.Image]) -> list[View]:
        return list(map(self.backbone.unseen, images))

    def _read(self, paths: list[Path], look: Callable[[Sequence[Image.Image]], list[View]]) -> list[View]:
        if (half := len(paths) // 2) and sum(math.prod(image_size(path)) for path in paths) > PIXELS_PER_PASS:
            return self._read(paths[:half], look) + self._read(paths[half:], look)
        try:
            return look([open_image(path) for path in paths])
        except ValueError as error:  # the processor refused one, for its aspect ratio for example
            if len(paths) > 1:
                return [view for path in paths for view in self._read([path], look)]
            raise InputError(f"{paths[0]}: {error}. Crop the image, or remove its examples.") from None

    def _remember(self, key: str, view: View) -> None:
        if key not in self._memory:
            self._memory[key] = view
            self._memory_left -= view.features.nbytes
        self._memory.move_to_end(key)
        while self._memory_left < 0:
            self._memory_left += self._memory.popitem(last=False)[1].features.nbytes

    def _load(self, key: str) -> View | None:
        if not self.folder:
            return None
        try:
            stored = load_file(self.folder / key)
        except (FileNotFoundError, SafetensorError):
            return None
        size, resized = map(tuple, stored.pop("sizes").tolist())
        tokens, positions, features = (stored[name].clone() for name in ("tokens", "positions", "features"))
        return View(tokens, positions, features, size, resized)

    def _store(self, key: str, view: View) -> None:
        if self.folder and self._disk_left >= view.features.nbytes:
            tensors = {name: getattr(view, name).contiguous() for name in ("tokens", "positions", "features")}
            with replacing(self.folder / key) as scratch:
                save_file(tensors | {"sizes": torch.tensor([view.size, view.resized])}, scratch)
                self._disk_left -= scratch.stat().st_size
