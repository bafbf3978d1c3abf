# The teacher learns to read the hint, and to name that word whatever has been guessed so far.
output: ../../runs/guessing/teacher
student: {model: ../../runs/guessing/pruned}
domains:
  guessing: {train: ../../runs/guessing/data/lessons.jsonl, holdout: null, samples_per_update: 16}
objective: {type: sft}
training: {epochs: 1, learning_rate: 2e-3, schedule: {type: linear, warmup_updates: 5}, checkpoint_every: 0}
