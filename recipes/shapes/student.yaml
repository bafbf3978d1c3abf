# The student answers both questions, and the specialist of each scores its answers. It reads no label.
output: ../../runs/shapes/student
student:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  processor:
    {do_image_splitting: false, size: {longest_edge: 256}, max_image_size: {longest_edge: 256}, image_seq_len: 16}
  lora: {}
teachers:  # Each export has the processor with which it was trained.
  counting: {model: ../../runs/shapes/counting/model}
  position: {model: ../../runs/shapes/position/model}
domains:
  counting:
    train: ../../runs/shapes/data/counting/train.jsonl
    eval: ../../runs/shapes/data/counting/dev.jsonl
    test: ../../runs/shapes/data/counting/test.jsonl
    task: exact
    samples_per_update: 6
  position:
    train: ../../runs/shapes/data/position/train.jsonl
    eval: ../../runs/shapes/data/position/dev.jsonl
    test: ../../runs/shapes/data/position/test.jsonl
    task: exact
    samples_per_update: 10  # The base model is slow to learn this one.
objective: {type: topk_kl, direction: forward}
sampling: {max_tokens: 2}
training:
  updates: 120
  learning_rate: 5e-4
  schedule: {type: linear, warmup_updates: 3}
  max_lag: 0
  eval_every: 0
  checkpoint_every: 0
