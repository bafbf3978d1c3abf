# The third specialist. Like the other two, it is trained from the demo's base model, and on its own task alone.
output: ../../runs/third-teacher/teacher
student: {model: ../../runs/demo/stages/base}
forget: all
domains:
  reverse:
    train: ../../runs/third-teacher/data/reverse-train.jsonl
    eval: ../../runs/third-teacher/data/reverse-dev.jsonl
    task: exact
objective: {type: sft}
sampling: {max_tokens: 10}
training: {updates: 60, learning_rate: 1e-3, schedule: {type: linear}, eval_every: 0, checkpoint_every: 0}
