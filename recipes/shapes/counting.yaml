# A specialist: SFT on the counting rows. The vision tower stays frozen.
output: ../../runs/shapes/counting
student:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  # A picture is one tile of 256 pixels, and so 16 tokens.
  processor:
    {do_image_splitting: false, size: {longest_edge: 256}, max_image_size: {longest_edge: 256}, image_seq_len: 16}
  lora: {}
domains:
  counting:
    train: ../../runs/shapes/data/counting/train.jsonl
    eval: ../../runs/shapes/data/counting/dev.jsonl
    task: exact
    samples_per_update: 10
objective: {type: sft}
sampling: {max_tokens: 2}
training:
  {updates: 60, learning_rate: 5e-4, schedule: {type: linear, warmup_updates: 3}, eval_every: 0, checkpoint_every: 0}
