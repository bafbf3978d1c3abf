# For comparison: start again from the demo's base model, with all three teachers.
output: ../../runs/third-teacher/again
student: {model: ../../runs/demo/stages/base}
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
  countdown:
    train: ../../runs/demo/data/countdown-train.jsonl
    eval: ../../runs/demo/data/countdown-dev.jsonl
    test: ../../runs/demo/data/countdown-test.jsonl
    task: countdown
  graph_color:
    train: ../../runs/demo/data/graph_color-train.jsonl
    eval: ../../runs/demo/data/graph_color-dev.jsonl
    test: ../../runs/demo/data/graph_color-test.jsonl
    task: graph_color
sampling: {max_tokens: 10}
