#!/usr/bin/env bash
# Trains both teachers and the student, and scores the test files: run.sh [DATA_FOLDER [OUTPUT_FOLDER]]
# Run again, it resumes.
set -euo pipefail
here=$(dirname "$0")
data=${1:-$here/../../data}
out=${2:-$here/../../runs/banking-snips}
banking=("domains.banking.train=$data/banking77/train.csv" "domains.banking.test=$data/banking77/test.csv")
snips=("domains.snips.train=$data/snips/train.jsonl.gz" "domains.snips.test=$data/snips/test.jsonl.gz")

mopd run "$here/banking.yaml" "output=$out/banking" "${banking[@]}"
mopd run "$here/snips.yaml" "output=$out/snips" "${snips[@]}"
mopd run "$here/auto.yaml" "output=$out/student" "${banking[@]}" "${snips[@]}" \
  "teachers.banking.model=$out/banking" "teachers.snips.model=$out/snips"
mopd compare "$out/student" --split test --out "$out/test.html"
