checkpoint: zai-org/GLM-4.1V-9B-Base
family: glm4v
weights_gib: 20
gpu_gib: 44  # an estimate, not a measurement
