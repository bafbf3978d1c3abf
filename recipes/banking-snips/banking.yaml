# The first teacher: SFT on BANKING77's intents. README.md in this folder has the data and the commands.
output: ../../runs/banking-snips/banking
student: {model: HuggingFaceTB/SmolLM2-135M}
domains:
  banking:
    train: ../../data/banking77/train.csv
    test: ../../data/banking77/test.csv
    prompt_template: "Customer: {{ text | trim }}\nIntent:"
    completion_template: " {{ category | replace('_', ' ') }}"
    task: exact
    samples_per_update: 16
objective: {type: sft}
training: {updates: 160}
