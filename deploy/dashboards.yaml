# The dashboards' source. After a change, run `make dashboards`, which writes deploy/helm/dashboards/.
#
# A dashboard is a map of rows, and a row is a list of panels. `queries` maps a legend to PromQL, in which $RUN selects
# one release's pods, and $LAST(SERIES) is the last value that the newest trainer in the time range gave, even if it has
# ended. A panel `shows` a graph (the default), a stacked graph, its values `now`, or only their legends, as `words`.
# A restarted pod has new series, so queries aggregate `pod` away unless they compare pods.

Learning:
  At a glance:
    - title: Outcome
      about: The state of the trainer's Job. For a run that has ended, choose a time range that includes its end.
      shows: words
      queries:
        "{{state}}": |
          topk(1, max by (state) (
            max_over_time(mopd_job_state_timestamp_seconds{$RUN, state!="Running"}[$__range])
            or mopd_job_state_timestamp_seconds{$RUN}
          ))
    - title: Verdict
      about: Whether the student was better on held-out rows at its last evaluation than before training.
      shows: words
      queries:
        "{{verdict}}": max by (verdict) ($LAST(mopd_trainer_verdict{$RUN})) == 1
    - title: Latest accuracy
      shows: now
      unit: percentunit
      queries:
        "{{domain}}: {{model}}": max by (domain, model) ($LAST(mopd_trainer_eval_score{$RUN}))
    - title: Update
      shows: now
      queries:
        Done: max($LAST(mopd_trainer_update{$RUN}))
        Target: max($LAST(mopd_trainer_updates{$RUN}))
    - title: Time left
      about: At the run's mean pace so far, which includes its evaluations and checkpoints.
      shows: now
      unit: dtdurations
      queries:
        Time: max(mopd_trainer_seconds_left{$RUN} >= 0)
    - &bottleneck
      title: Bottleneck
      about: >-
        The trainer, unless it waits for samples over a tenth of the time (over half at lag 0, where stages take turns).
        Then it is rollout or the teachers, whichever prompts spend longer with.
      shows: now
      names: {1: Trainer, 2: Rollout, 3: Teachers}
      queries:
        # `or` keeps the first of its sides that has a value.
        Bottleneck: |
          (
            vector(1) and
              sum(rate(mopd_trainer_phase_seconds_total{$RUN, phase="wait"}[$window]))
              / sum(rate(mopd_trainer_phase_seconds_total{$RUN}[$window]))
              <= (vector(0.1) and max(mopd_trainer_figure{$RUN, figure="max_lag"}) > 0 or vector(0.5))
            or vector(3) and
              sum(rate(mopd_rollout_stage_seconds_total{$RUN, stage="score"}[$window]))
              > sum(rate(mopd_rollout_stage_seconds_total{$RUN, stage="generate"}[$window]))
            or vector(2)
          )
          and count(mopd_trainer_update{$RUN})
    - &alerts
      title: Alerts
      about: Those that fire now. The runbook has a cure for each.
      shows: words
      queries:
        "{{alert}}": |
          max by (alert) (label_join(
            ALERTS{alertname=~"Mopd.+", alertstate="firing", namespace="$namespace", release="$release"},
            "alert", " ", "alertname", "teacher", "replica", "domain", "kind"
          ))
    - title: Reward failures
      about: >-
        The answers on which a task raised, hung or returned no number: those trained on in the whole run, the prompts
        dropped for that, and those of the last evaluation.
      shows: now
      queries:
        Trained: max($LAST(mopd_trainer_failed_rewards{$RUN}))
        Dropped: sum(last_over_time(mopd_buffer_dropped_total{$RUN, reason=~"(reward|environment)_failed"}[$__range]))
        Evaluated: sum($LAST(mopd_trainer_eval_failed{$RUN}))
    - title: Skipped updates
      about: Since the trainer last started. A skipped update changes no weight.
      shows: now
      queries:
        "{{reason}}": max by (reason) ($LAST(mopd_trainer_skipped_updates_total{$RUN}))

  By domain:
    - title: Accuracy
      about: Of the student, its start and each domain's teacher. It needs the domain's `eval` and `task`.
      unit: percentunit
      queries:
        # The last score is in one scrape only, which a step of the graph could pass over.
        "{{domain}}: {{model}}": >-
          max by (domain, model) (last_over_time(mopd_trainer_eval_score{$RUN}[$__rate_interval]))
    - title: Reverse KL
      about: Nats a token between the sampler and the teacher. Distillation drives it down.
      queries:
        "{{domain}}": max by (domain) (mopd_trainer_domain_figure{$RUN, figure="reverse_kl"})
    - title: Reward
      about: The mean task reward of the samples trained. It is diagnostic unless the objective uses it.
      queries:
        "{{domain}}": max by (domain) (mopd_trainer_domain_figure{$RUN, figure="reward"})
    - title: Task metrics
      about: The mean of each metric that an environment, the tools or a reward function's dict reports.
      queries:
        "{{domain}}, {{split}}: {{metric}}": >-
          max by (domain, split, metric) (last_over_time(mopd_trainer_task_metric{$RUN}[$__rate_interval]))
    - title: Entropy
      about: The student's, in nats a token. A fall towards 0 while accuracy is flat is a collapse.
      queries:
        "{{domain}}": max by (domain) (mopd_trainer_domain_figure{$RUN, figure="entropy"})
    - title: Response length
      about: Mean tokens a response.
      queries:
        "{{domain}}": max by (domain) (mopd_trainer_domain_figure{$RUN, figure="response_tokens"})
    - title: Truncation
      about: The share of trained responses that reached the token limit.
      unit: percentunit
      queries:
        "{{domain}}": max by (domain) (mopd_trainer_domain_figure{$RUN, figure="truncated_share"})

  Optimiser:
    - title: Loss
      about: A gap in the line is a loss that was not finite.
      queries:
        Loss: max(mopd_trainer_figure{$RUN, figure="loss"})
    - title: Gradient norm
      about: Before clipping.
      queries:
        Norm: max(mopd_trainer_figure{$RUN, figure="grad_norm"})
    - title: Learning rate
      unit: sci
      queries:
        Rate: max(mopd_trainer_figure{$RUN, figure="learning_rate"})
    - title: Sampler/trainer mismatch
      about: The mean absolute gap between their log-probabilities of the sampled tokens. It grows with lag.
      queries:
        "{{domain}}": max by (domain) (mopd_trainer_domain_figure{$RUN, figure="logprob_mismatch"})
    - title: Candidate mass
      about: The probability that the candidates cover, under the candidate objective. If low, raise `objective.top_k`.
      unit: percentunit
      queries:
        Mass: max(mopd_trainer_figure{$RUN, figure="candidate_mass"})

Pipeline:
  Now:
    - *bottleneck
    - *alerts
    - title: Since the last update
      about: Or since the trainer started.
      shows: now
      unit: s
      queries:
        Time: time() - max(mopd_trainer_progress_timestamp_seconds{$RUN} > 0)
    - title: Pods that answer
      about: Of the trainer's pods, only the first is counted.
      shows: now
      queries:
        "{{component}}": sum by (component) (up{$RUN})
    - title: Checkpoint age
      about: The work that a crash would lose now. Until the first checkpoint, it counts from the trainer's start.
      shows: now
      unit: s
      queries:
        Age: time() - max(mopd_trainer_checkpoint_timestamp_seconds{$RUN} > 0)

  What a stall is waiting for:
    - title: Each rank's phase
      about: How long each rank has been in its phase. One that is in another phase than the rest holds them up.
      shows: now
      unit: s
      queries:
        "Rank {{rank}}: {{phase}}": max by (rank, phase) (mopd_trainer_rank_phase_seconds{$RUN})
    - title: Short domains
      about: The prompts that the next batch lacks.
      shows: now
      queries:
        "{{domain}}": max by (domain) (mopd_buffer_missing{$RUN})
    - title: Oldest lease
      about: The rollout replica that has held a prompt longest. Its name begins with its pod's.
      shows: now
      unit: s
      queries:
        "{{replica}}": max by (replica) (mopd_buffer_oldest_lease_seconds{$RUN})

  Pods:
    - title: Restarts
      about: The crashes of each pod, and for the trainer, of the pods that it replaced. An eviction is not counted.
      queries:
        "{{replica}}": max by (replica) (mopd_replica_crashes{$RUN})
    - title: Memory
      about: Each pod's working set, from the kubelet, and its limit if it has one.
      unit: bytes
      queries:
        "{{pod}}": |
          sum by (pod) (max by (pod, container) (
            container_memory_working_set_bytes{namespace="$namespace", pod=~"$PODS", container!~"|POD"}
          ))
        "{{replica}}: limit": max by (replica) (mopd_replica_memory_limit_bytes{$RUN})
    - title: Disk
      about: The room on the run's volume. Each checkpoint needs its own size before an older one is removed.
      unit: bytes
      queries:
        Free: min(mopd_volume_free_bytes{$RUN})
        One checkpoint: max(mopd_trainer_checkpoint_bytes{$RUN} > 0)

  Throughput:
    - title: Trainer time
      about: The share of time in each phase. `wait` is for samples.
      shows: stack
      unit: percentunit
      queries:
        "{{phase}}": sum by (phase) (rate(mopd_trainer_phase_seconds_total{$RUN}[$window]))
    - title: Trainer idle
      about: The share of time in which the trainer is not training, whatever the cause.
      unit: percentunit
      queries:
        Idle: |
          sum(rate(mopd_trainer_phase_seconds_total{$RUN, phase!="train"}[$window]))
          / sum(rate(mopd_trainer_phase_seconds_total{$RUN}[$window]))
    - title: Prompts in each stage
      about: The mean number being generated and being scored. They queue at the slower stage.
      shows: stack
      queries:
        "{{stage}}": sum by (stage) (rate(mopd_rollout_stage_seconds_total{$RUN}[$window]))
    - title: Tokens a second
      queries:
        Generated: sum(rate(mopd_rollout_tokens_total{$RUN}[$window]))
        Scored: sum(rate(mopd_teacher_scored_tokens_total{$RUN}[$window]))
        Trained: sum(rate(mopd_trainer_tokens_total{$RUN}[$window]))
    - title: MFU
      about: The share of its devices' peak arithmetic that the trainer uses while it trains (model FLOPs utilisation).
      unit: percentunit
      queries:
        MFU: max(mopd_trainer_figure{$RUN, figure="mfu"})

  Buffer:
    - title: Buffer depth
      about: Slots by state. Many `filled` mean a slow trainer; many `open`, too few replicas or `rollout.max_leases`.
      shows: stack
      queries:
        "{{state}}": sum by (state) (mopd_buffer_slots{$RUN})
    - title: Bytes buffered
      about: The samples in Redis, which `buffer.max_mib` bounds. Larger samples wait on the volume, and are not counted.
      unit: bytes
      queries:
        Samples: max(mopd_buffer_bytes{$RUN})
    - title: Backlog
      about: Prompts that have yet to be generated, and those that are with a teacher. The autoscalers follow these.
      queries:
        "{{stage}}": sum by (stage) (mopd_buffer_backlog{$RUN})
    - title: Lag
      about: How many versions old the last update's samples were.
      queries:
        "{{domain}}: mean": max by (domain) (mopd_trainer_domain_figure{$RUN, figure="mean_lag"})
        Most: max(mopd_trainer_figure{$RUN, figure="max_lag"})
    - title: Prompts settled a minute
      queries:
        "{{domain}}: {{outcome}}": 60 * sum by (domain, outcome) (rate(mopd_buffer_puts_total{$RUN}[$window]))
    - title: Dropped prompts
      about: By reason, since the buffer started. It has no data until a prompt is dropped.
      queries:
        "{{domain}}: {{reason}}": max by (domain, reason) (mopd_buffer_dropped_total{$RUN}) > 0

  Teachers:
    - title: Teacher latency
      about: Of one attempt to score a sample, with its time in the teacher's queue.
      unit: s
      queries:
        "{{teacher}}: median": >-
          histogram_quantile(0.5, sum by (teacher, le) (rate(mopd_teacher_client_seconds_bucket{$RUN}[$window])))
        "{{teacher}}: p95": >-
          histogram_quantile(0.95, sum by (teacher, le) (rate(mopd_teacher_client_seconds_bucket{$RUN}[$window])))
    - title: Teacher retries a minute
      about: Attempts that failed, by gRPC status.
      queries:
        "{{teacher}}: {{status}}": >-
          60 * sum by (teacher, status) (rate(mopd_teacher_client_attempts_total{$RUN, status!="OK"}[$window]))

  Weights:
    - title: Weight-update time
      about: Mean seconds a version, for the trainer to hand it over and for a replica to take it up.
      unit: s
      queries:
        Trainer publishes: >-
          sum(increase(mopd_trainer_phase_seconds_total{$RUN, phase="publish"}[$window]))
          / (sum(delta(mopd_trainer_update{$RUN}[$window])) > 0)
        Replica loads: >-
          sum(increase(mopd_rollout_weight_load_seconds_sum{$RUN}[$window]))
          / (sum(increase(mopd_rollout_weight_load_seconds_count{$RUN}[$window])) > 0)
    - title: Versions
      about: A replica that stays below the announced version is not loading weights.
      queries:
        Announced: max(mopd_buffer_version{$RUN})
        "{{pod}}": max by (pod) (mopd_rollout_version{$RUN})

  # The DCGM exporter names each GPU's pod. Unless its scrape honours labels, Prometheus renames them `exported_*`.
  GPUs:
    - title: GPU use
      about: The mean over each pod's GPUs, from NVIDIA's DCGM exporter.
      unit: percent
      queries:
        "{{pod}}": avg by (pod) (DCGM_FI_DEV_GPU_UTIL{namespace="$namespace", pod=~"$PODS"})
        "{{exported_pod}}": >-
          avg by (exported_pod) (DCGM_FI_DEV_GPU_UTIL{exported_namespace="$namespace", exported_pod=~"$PODS"})
    - title: GPU memory
      about: The memory used on each pod's fullest GPU, from NVIDIA's DCGM exporter.
      unit: mbytes
      queries:
        "{{pod}}": max by (pod) (DCGM_FI_DEV_FB_USED{namespace="$namespace", pod=~"$PODS"})
        "{{exported_pod}}": >-
          max by (exported_pod) (DCGM_FI_DEV_FB_USED{exported_namespace="$namespace", exported_pod=~"$PODS"})
    - title: GPU turns
      about: With `placement` set to `turns`, the share of the time in which each role holds the GPUs.
      unit: percentunit
      queries:
        "{{role}}": max by (role) (avg_over_time(mopd_turn_held{$RUN}[$window]))
    - title: GPU time lost to copies
      about: With `placement` set to `turns`, the share of the time in which a role moves its tensors to or from the host.
      unit: percentunit
      queries:
        "{{role}}": max by (role) (rate(mopd_turn_seconds_total{$RUN, activity="copy"}[$window]))
    - title: GPU copies of teachers a minute
      about: Teachers that take turns should each be copied at most once an update.
      queries:
        "{{teacher}}": 60 * sum by (teacher) (rate(mopd_teacher_copies_total{$RUN}[$window]))
