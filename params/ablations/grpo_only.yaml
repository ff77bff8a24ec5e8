# Table 3: GRPO from the base model. The paper raises both format rewards for it.
cold_start: false
reward_tags: 0.5
reward_valid_entity: 0.5
