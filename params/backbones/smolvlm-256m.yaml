checkpoint: HuggingFaceTB/SmolVLM-256M-Instruct
weights_gib: 0.5
location_tokens: true
