checkpoint: Qwen/Qwen2.5-VL-7B-Instruct
family: qwen2_5_vl
reported_as: Qwen2.5-VL-7B
weights_gib: 16
gpu_gib: 38  # an estimate, not a measurement
