checkpoint: OpenGVLab/InternVL2_5-4B
family: internvl
reported_as: InternVL2.5-4B
weights_gib: 8
gpu_gib: 24  # an estimate, not a measurement
image_tokens: 1280  # four tiles and the thumbnail; with fewer, a square image is one 448 px tile
grpo_max_length: 2048  # room for that image and the longest answer
