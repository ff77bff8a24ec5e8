# Table 4: without the relational consistency reward.
reward_relation: 0
