# The demo's teachers, and a student that shares no training with them and lacks their skills.
#   make demo && mopd run recipes/unskilled-base.yaml && mopd campaign recipes/campaigns/far-teacher.yaml
config: ../../runs/demo/run.yaml
output: ../../runs/far-teacher
seeds: [0, 1, 2]

overrides:
  student.model: ../../runs/unskilled-base/model
  training: {updates: 300, learning_rate: 2e-3, eval_every: 100, checkpoint_every: 0}

variants:
  forward:
    objective: {type: topk_kl, direction: forward}
  reverse:
    objective: {type: topk_kl, direction: reverse}
    training.schedule.warmup_updates: 30  # Without this, the student's answers can turn to noise for good.
