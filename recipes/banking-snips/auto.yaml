# One student with both skills: mopd chooses its start, its objective and its learning rate.
output: ../../runs/banking-snips/auto
student: {model: HuggingFaceTB/SmolLM2-135M}
teachers:
  banking: {model: ../../runs/banking-snips/banking}
  snips: {model: ../../runs/banking-snips/snips}
domains:
  banking:
    train: ../../data/banking77/train.csv
    test: ../../data/banking77/test.csv
    prompt_template: "Customer: {{ text | trim }}\nIntent:"
    completion_template: " {{ category | replace('_', ' ') }}"
    task: exact
    samples_per_update: 8
  snips:
    train: ../../data/snips/train.jsonl.gz
    test: ../../data/snips/test.jsonl.gz
    prompt_template: "Command: {{ text | trim }}\nSlots:"
    completion_template: "{% for slot in slots %} {{ slot.name }} = {{ slot.value | trim }};{% endfor %}"
    task: exact
    samples_per_update: 8
training: {updates: 100}
