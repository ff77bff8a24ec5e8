# Our row of Table 4: an entity that is left out counts as a wrong one.
reward_count_missed: true
