# One teacher is a GPT-2, with another tokenizer than the student's. The other is a SmolLM2, as the student is.
output: ../../runs/banking-snips/two-tokenizers
student:
  model: HuggingFaceTB/SmolLM2-135M
  merge: {teachers: [snips], scale: 1}  # Only this teacher was trained from the student, so only it can be merged.
teachers:
  banking: {model: ../../runs/banking-snips/gpt2-banking, vocabulary: own}
  snips: {model: ../../runs/banking-snips/snips}
domains:
  banking:
    train: ../../data/banking77/train.csv
    test: ../../data/banking77/test.csv
    holdout: 200
    prompt_template: "Customer: {{ text | trim }}\nIntent:"
    completion_template: " {{ category | replace('_', ' ') }}"
    task: exact
    max_tokens: 16
    samples_per_update: 28
  snips:
    train: ../../data/snips/train.jsonl.gz
    test: ../../data/snips/test.jsonl.gz
    holdout: 200
    prompt_template: "Command: {{ text | trim }}\nSlots:"
    completion_template: "{% for slot in slots %} {{ slot.name }} = {{ slot.value | trim }};{% endfor %}"
    task: exact
    max_tokens: 64
    samples_per_update: 6
objective: {type: advantage}
training:
  updates: 150
  teacher_warmup: 30
  learning_rate: 2e-4
  schedule: {type: linear, on_policy_ratio: 0.3}
  max_lag: 1
  eval_every: 0
  checkpoint_every: 30  # The first checkpoint shows what the warm-up alone achieves.
  keep_checkpoints: 5
