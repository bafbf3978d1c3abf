#!/usr/bin/env bash
# Adds a third teacher to the demo's student in runs/third-teacher/, and scores the test rows. Run `make demo` first.
# Run again, it resumes.
set -euo pipefail
cd "$(dirname "$0")"
out=../../runs/third-teacher

python prepare.py "$out/data"
for stage in teacher student again; do
  mopd run "$stage.yaml"
done
mopd run student.yaml "output=$out/forgetting" forget=all

for model in ../demo/run teacher student forgetting again; do
  echo "$model"
  mopd eval student.yaml --split test --model "$out/$model"
done
