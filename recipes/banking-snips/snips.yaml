# The second teacher: SFT on SNIPS's slots. README.md in this folder has the data and the commands.
output: ../../runs/banking-snips/snips
student: {model: HuggingFaceTB/SmolLM2-135M}
domains:
  snips:
    train: ../../data/snips/train.jsonl.gz
    test: ../../data/snips/test.jsonl.gz
    prompt_template: "Command: {{ text | trim }}\nSlots:"
    completion_template: "{% for slot in slots %} {{ slot.name }} = {{ slot.value | trim }};{% endfor %}"
    task: exact
    samples_per_update: 16
objective: {type: sft}
training: {updates: 80}
