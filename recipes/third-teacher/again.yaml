# For comparison: start again from the demo's base model, with a merge of all three teachers and student.yaml's settings.
output: ../../runs/third-teacher/again
student: {model: ../../runs/demo/stages/base, merge: {scale: 0.5}}
teachers:
  countdown: {model: ../../runs/demo/stages/countdown}
  graph_color: {model: ../../runs/demo/stages/graph_color}
  reverse: {model: ../../runs/third-teacher/teacher}
domains:
  reverse:
    train: ../../runs/third-teacher/data/reverse-train.jsonl
    eval: ../../runs/third-teacher/data/reverse-dev.jsonl
    test: ../../runs/third-teacher/data/reverse-test.jsonl
    task: exact
    share: 4
  countdown:
    train: ../../runs/demo/data/countdown-train.jsonl
    eval: ../../runs/demo/data/countdown-dev.jsonl
    test: ../../runs/demo/data/countdown-test.jsonl
    task: countdown
    share: 2
  graph_color:
    train: ../../runs/demo/data/graph_color-train.jsonl
    eval: ../../runs/demo/data/graph_color-dev.jsonl
    test: ../../runs/demo/data/graph_color-test.jsonl
    task: graph_color
    samples_per_update: 16
sampling: {max_tokens: 10}
objective: {type: topk_kl, direction: forward}
training:
  updates: 80
  teacher_warmup: 40
  learning_rate: 2e-3
  schedule: {type: linear, warmup_updates: 4}
  eval_every: 0
  checkpoint_every: 0
