# The demo's student gains the third skill. Its two domains are kept from its run, and mopd chooses the settings.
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
sampling: {max_tokens: 10}
