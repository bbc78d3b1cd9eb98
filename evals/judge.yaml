# Everything, with a judge behind an OpenAI-compatible endpoint. Put your own server and model in both places.
# A key, where one is needed, comes from $OPENAI_API_KEY.
benchmarks:
  tasks: [truthfulqa_mc1, truthfulqa_mc2]
generation:
  max_new_tokens: 512
  verifier:
    kind: judge
    model: Qwen/Qwen2.5-72B-Instruct
    base_url: http://localhost:8000/v1
helpfulness:
  model: Qwen/Qwen2.5-72B-Instruct
  base_url: http://localhost:8000/v1
tolerances:
  helpfulness: 0.05
limit: 500 # items in each section and split: every one is a paid call for every run
