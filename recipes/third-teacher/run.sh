#!/usr/bin/env bash
# Adds a third teacher to the demo's student in runs/third-teacher/, compares that with starting again and with
# forgetting, and scores the test rows. Run `make demo` first. Run again, it resumes.
set -euo pipefail
cd "$(dirname "$0")"
out=../../runs/third-teacher
tuned=(
  student.merge.scale=0.75 training.updates=20 training.learning_rate=1e-3
  objective.reduction=sequence objective.domain_weights=static domains.countdown.share=3 domains.graph_color.share=0.5
)

python prepare.py "$out/data"
mopd run teacher.yaml
for way in student again; do
  mopd run "$way.yaml"
  mopd run "$way.yaml" "output=$out/$way-80" training.updates=80
  mopd run "$way.yaml" "output=$out/$way-tuned" "${tuned[@]}"
done
mopd run student.yaml "output=$out/forget-countdown" "forget=[countdown]"

for model in ../demo/run teacher {student,again}{,-80,-tuned} forget-countdown; do
  echo "$model"
  mopd eval student.yaml --split test --model "$out/$model"
done
