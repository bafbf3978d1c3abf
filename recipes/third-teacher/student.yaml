# The demo's student gains the third skill. Countdown and graph colouring are kept from its run.
output: ../../runs/third-teacher/student
student: {model: ../../runs/demo/run}
teachers:
  reverse: {model: ../../runs/third-teacher/teacher}
domains:
  reverse:
    train: ../../runs/third-teacher/data/reverse-train.jsonl
    eval: ../../runs/third-teacher/data/reverse-dev.jsonl
    test: ../../runs/third-teacher/data/reverse-test.jsonl
    task: exact
    share: 4
  countdown: {kept: true, share: 2}
  graph_color: {kept: true, samples_per_update: 16}
sampling: {max_tokens: 10}
objective: {type: topk_kl, direction: forward}
training:
  updates: 80
  teacher_warmup: 40
  learning_rate: 2e-3
  schedule: {type: linear, warmup_updates: 4}
  eval_every: 0
  checkpoint_every: 0
