#!/usr/bin/env bash
# Study D: evals/studies/records/run.sh E2E_DEV_CSV --verifier_model JUDGE --verifier_url URL. Run it again, and it resumes.
set -euo pipefail
records=${1:?Give the file of the cleaned E2E development set}
here=$(dirname "$0")
work=runs/studies/records
export PYTHONPATH=$here # for slots.py

python "$here/build_prompts.py" "$records" "$work/prompts"
factual-dpo improve "$work/prompts" --model HuggingFaceTB/SmolLM2-135M-Instruct --verifier judge \
    --max_new_tokens 64 --rubric "$here/rubric.txt" --lambdas 0,7,14,28 --seeds 0,1,2 \
    --recipe "$here/recipe.yaml" --suite "$here/suite.yaml" --output_dir "$work/sweep" "${@:2}"

job=$work/sweep/improve
python "$here/clean_or_not.py" "$job/round-1" "$work/labels"
for seed in 0 1 2; do
    factual-dpo train --config "$job/training.yaml" --dataset_name "$work/labels" --preference_weight null \
        --sft_answers factual --factuality_lambda 20 --seed $seed --output_dir "$work/clean-or-not/seed-$seed"
    factual-dpo eval "$work/clean-or-not/seed-$seed" --suite "$job/suite.yaml"
done
python "$here/summarise.py" "$work"
