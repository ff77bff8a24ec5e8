checkpoint: OpenGVLab/InternVL3_5-8B-HF
family: internvl
reported_as: InternVL3.5-8B
weights_gib: 17
gpu_gib: 42  # an estimate, not a measurement
image_tokens: 1280  # four tiles and the thumbnail; with fewer, a square image is one 448 px tile
grpo_max_length: 2048  # room for that image and the longest answer
