# Each method tries the same rates with one seed. The test games are left out, so the development games choose.
config: student.yaml
output: ../../runs/guessing/campaign
seeds: [0]
overrides: {domains.guessing.test: null}

variants:
  on-policy-3e-3: {training.learning_rate: 3e-3}
  sft-3e-3:
    # The teacher plays every game. Its games are short, so the same arithmetic buys more of them.
    <<: &sft {training.teacher_warmup: 50, domains.guessing.samples_per_update: 88}
    training.learning_rate: 3e-3
  on-policy-1e-3: {training.learning_rate: 1e-3}
  sft-1e-3: {<<: *sft, training.learning_rate: 1e-3}
