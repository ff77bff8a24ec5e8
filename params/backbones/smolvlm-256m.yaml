checkpoint: HuggingFaceTB/SmolVLM-256M-Instruct
weights_gib: 0.5
