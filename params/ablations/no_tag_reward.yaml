# Table 4: without the first-level format reward.
reward_tags: 0
