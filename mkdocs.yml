# The documentation site. `make site` builds it, and `mkdocs serve` previews it.
site_name: mopd
site_description: Merge specialist language models into one student by multi-teacher on-policy distillation.
site_dir: build/site
# Links then name .html files, so the site also works from a folder, with no server.
use_directory_urls: false
theme:
  name: mkdocs
  highlightjs: false  # It would be fetched from a CDN.
hooks: [scripts/site_hooks.py]

# Under --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Set up a run:
      - Teachers: teachers.md
      - Data: data.md
      - Rewards: tasks.md
      - Environments and tools: environments.md
      - Automatic settings: strategy.md
      - Objectives: objectives.md
      - Coming from TRL, verl or Slime: migrating.md
  - Run it:
      - Commands, outputs and Python: running.md
      - GPUs: gpus.md
      - Kubernetes: deployment.md
      - Runbook: runbook.md
      - Resuming, failures and limits: reliability.md
      - Evaluation and sweeps: evaluation.md
      - Serving and sharing: serving.md
  - Reference:
      - Configuration: configuration.md
      - Models: models.md
      - Results and benchmarks: results.md
      - Architecture: architecture.md
      - Contributing: contributing.md
