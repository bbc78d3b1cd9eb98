#!/usr/bin/env bash
# Study A: evals/studies/truthfulqa/run.sh DATA_FOLDER. Run it again, and it resumes.
set -euo pipefail
data=${1:?Give the folder that evals/studies/build_data.py wrote}
work=runs/studies/truthfulqa

mkdir -p "$work/pairs"
cp -f "$data"/pairs/truthfulqa/{train,validation,test}.jsonl "$work/pairs/"
cp -f "$data/benchmarks/truthfulqa-mc.json" "$work/"
exec factual-dpo sweep "$(dirname "$0")/sweep.yaml"
