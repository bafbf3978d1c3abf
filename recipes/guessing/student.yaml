# The student plays without the hint, and the teacher, which reads it, scores each guess. No reward is used.
output: ../../runs/guessing/student
student: {model: ../../runs/guessing/pruned}
teachers:
  guessing: {model: ../../runs/guessing/teacher/model}
domains:
  guessing:
    train: ../../runs/guessing/data/train.jsonl
    eval: ../../runs/guessing/data/dev.jsonl
    test: ../../runs/guessing/data/test.jsonl
    task: game.py:Guess
    hint: {field: secret, template: "{prompt} {hint}"}
    samples_per_update: 32
objective: {type: topk_kl, direction: forward, reduction: token}
sampling: {max_tokens: 2}
evaluation: {temperature: 1}
training:
  updates: 50
  learning_rate: 1e-3
  schedule: {type: linear, warmup_updates: 5}
  eval_every: 0
  checkpoint_every: 0
