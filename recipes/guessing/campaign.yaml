# Each method's rate from tuning.yaml, with three seeds, on the test games. It reuses the tuning's runs of seed 0.
config: student.yaml
output: ../../runs/guessing/campaign
seeds: [0, 1, 2]

variants:
  on-policy-1e-3: {training.learning_rate: 1e-3}
  sft-1e-3: {training.learning_rate: 1e-3, training.teacher_warmup: 50, domains.guessing.samples_per_update: 88}
