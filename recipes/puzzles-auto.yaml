# The puzzle demo's last stage, with the start, the objective and the learning rate left to mopd. Run `make demo` first.
output: ../runs/puzzles-auto
student: {model: ../runs/demo/stages/base/model}
teachers:
  countdown: {model: ../runs/demo/stages/countdown/model}
  graph_color: {model: ../runs/demo/stages/graph_color/model}
domains:
  countdown:
    train: ../runs/demo/data/countdown-train.jsonl
    eval: ../runs/demo/data/countdown-dev.jsonl
    test: ../runs/demo/data/countdown-test.jsonl
    task: countdown
  graph_color:
    train: ../runs/demo/data/graph_color-train.jsonl
    eval: ../runs/demo/data/graph_color-dev.jsonl
    test: ../runs/demo/data/graph_color-test.jsonl
    task: graph_color
sampling: {max_tokens: 10}
