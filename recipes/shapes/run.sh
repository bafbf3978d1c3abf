#!/usr/bin/env bash
# Draws the pictures, trains both specialists and the student in runs/shapes/, and scores the test pictures.
# Run again, it resumes.
set -euo pipefail
cd "$(dirname "$0")"
out=../../runs/shapes

[ -f "$out/data/position/shuffled.jsonl" ] || python prepare.py "$out"
for stage in counting position student; do
  mopd run "$stage.yaml"
done

echo "The test pictures"
mopd compare "$out/student" --split test --out "$out/test.html"
echo "The control: the same pictures, shuffled among the rows. Chance is 25% in counting, and 20% in position."
mopd eval student.yaml --split test --model "$out/student/model" --json \
  "domains.counting.test=$out/data/counting/shuffled.jsonl" \
  "domains.position.test=$out/data/position/shuffled.jsonl" | tee "$out/shuffled.json"
