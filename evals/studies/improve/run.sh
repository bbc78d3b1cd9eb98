#!/usr/bin/env bash
# Study C: evals/studies/improve/run.sh SQUAD_DEV_V2_JSON [more options of improve]. Run it again, and it resumes.
set -euo pipefail
squad=${1:?Give the file of the SQuAD 2.0 development set}
here=$(dirname "$0")
work=runs/studies/improve

python "$here/build_prompts.py" "$squad" "$work/prompts"
exec factual-dpo improve "$work/prompts" --model HuggingFaceTB/SmolLM2-135M-Instruct --verifier reader \
    --samples 2 --max_new_tokens 12 --lambdas 0,20 --seeds 0,1,2 \
    --suite "$here/suite.yaml" --output_dir "$work/sweep" "${@:2}"
