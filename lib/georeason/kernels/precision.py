"""On a CPU that has units for bf16, a large frozen vision tower takes its products in bf16, as it does on a GPU."""

import os

import torch

from georeason.backbones import Backbone

FP32_VARIABLE = "GEOREASON_FP32"  # if it is set, a CPU computes everything in fp32
BF16_UNITS = torch.cpu._is_avx512_bf16_supported()  # a processor with AMX has these too
LARGE_TOWER = 2**24  # weights; a smaller one would spend the gain on casts


def tower_in_bf16(backbone: Backbone) -> bool:
    if not (BF16_UNITS and backbone.head.weight.is_cpu) or os.environ.get(FP32_VARIABLE):
        return False
    return not backbone.tower_varies and sum(map(torch.numel, backbone.tower_weights())) >= LARGE_TOWER


def tower_precision(backbone: Backbone) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=tower_in_bf16(backbone))
