#!/usr/bin/env bash
# Study B: evals/studies/closed-loop/run.sh DATA_FOLDER. Run it again, and it resumes.
set -euo pipefail
data=${1:?Give the folder that evals/studies/build_data.py wrote}
here=$(dirname "$0")
work=runs/studies/closed-loop

python "$here/split_questions.py" "$data/pairs/halueval-qa.jsonl" "$work/questions"
if [[ ! -e $work/pairs.jsonl ]]; then
    # Answers that reach the token limit are kept, as they are in the evaluation.
    factual-dpo pairs "$work/questions/train.jsonl" --output "$work/pairs.jsonl" \
        --model HuggingFaceTB/SmolLM2-135M-Instruct --samples 4 --temperature 0.8 --max_new_tokens 40 --keep_cut_off \
        --verifier nli --chunk_sentences 1 --rule min --threshold 0.5 --pairs_per_prompt 2
fi
exec factual-dpo sweep "$here/sweep.yaml"
