# GPT-2 teachers and a student of half their depth, so that no merge is possible.
output: ../../runs/banking-snips/distilgpt2
student: {model: distilbert/distilgpt2}
teachers:
  banking: {model: ../../runs/banking-snips/gpt2-banking}
  snips: {model: ../../runs/banking-snips/gpt2-snips}
domains:
  banking:
    train: ../../data/banking77/train.csv
    test: ../../data/banking77/test.csv
    holdout: 200
    prompt_template: "Customer: {{ text | trim }}\nIntent:"
    completion_template: " {{ category | replace('_', ' ') }}"
    task: exact
    max_tokens: 16
    samples_per_update: 8
  snips:
    train: ../../data/snips/train.jsonl.gz
    test: ../../data/snips/test.jsonl.gz
    holdout: 200
    prompt_template: "Command: {{ text | trim }}\nSlots:"
    completion_template: "{% for slot in slots %} {{ slot.name }} = {{ slot.value | trim }};{% endfor %}"
    task: exact
    max_tokens: 64
    samples_per_update: 16
training: {updates: 300, eval_every: 0, checkpoint_every: 0}
