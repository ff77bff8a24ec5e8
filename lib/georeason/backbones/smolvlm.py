"""SmolVLM, which loads as Idefics3: each image is resized to one square tile."""

import math

from georeason.backbones.base import Backbone
from georeason.backbones.frames import Frame


class SmolVLM(Backbone):
    native_frame = Frame(extent=99, digits=2)  # it has learnt none, and its tokenizer splits digits
    media_tokens = ("<image>", "<fake_token_around_image>", "<global-img>")
    pointing_request = ""

    def limit_image(self, tokens: int) -> int:
        config, images = self.model.config, self.processor.image_processor
        token_side = config.vision_config.patch_size * config.scale_factor
        across = min(math.isqrt(tokens), config.vision_config.image_size // token_side)
        # Without splitting, the first resize only costs time: the second makes the square.
        images.do_image_splitting = images.do_resize = False
        images.max_image_size = {"longest_edge": across * token_side}
        self.processor.image_seq_len = across**2
        return across**2
