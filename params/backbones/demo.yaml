# A small Qwen3-VL, pre-trained on the spot and kept in OUT/PROFILE/models.
checkpoint: demo
pretrain_steps: 1200
image_tokens: 64
# The only wordings that it knows.
zero_instruction: >-
  Locate the subject of the description and each object it relates to. Reply as
  <think>reasoning</think><answer>subject: [(x1,y1),(x2,y2)], object: [(x1,y1),(x2,y2)]</answer>
  with coordinates {frame}.
zero_query_prefix: " "
verifier_question: Is this {query}?
