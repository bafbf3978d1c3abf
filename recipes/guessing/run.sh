#!/usr/bin/env bash
# Trains the teacher, tunes both methods and compares them, in runs/guessing/. Run again, it resumes.
set -euo pipefail
cd "$(dirname "$0")"
out=../../runs/guessing

[ -f "$out/pruned/model.safetensors" ] || python prepare.py "$out"
mopd run teacher.yaml
mopd campaign tuning.yaml
mopd campaign campaign.yaml

for run in "$out"/campaign/*-1e-3/seed-*; do
  echo "${run#"$out"/campaign/}, greedy"
  mopd eval student.yaml --split test --model "$run" evaluation.temperature=0
done
