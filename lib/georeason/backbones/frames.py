"""The coordinates in which a model reads and writes boxes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Frame:
    extent: int | None  # the coordinate of the far edges; None for pixels of the resized image
    digits: int = 1  # numbers are padded with zeros to this width

    def factors(self, size: tuple[int, int], resized: tuple[int, int]) -> tuple[float, float]:
        """What to multiply x and y by, to go from pixels of the original image to this frame."""
        width, height = resized if self.extent is None else (self.extent, self.extent)
        return width / size[0], height / size[1]

    def __str__(self) -> str:
        return "in pixels" if self.extent is None else f"from 0 to {self.extent}"
