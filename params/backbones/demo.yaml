# A small Qwen3-VL, pre-trained on the spot and kept in OUT/PROFILE/models.
checkpoint: demo
pretrain_steps: 1200
image_tokens: 64
