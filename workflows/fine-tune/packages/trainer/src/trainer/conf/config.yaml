model: sentence-transformers/all-MiniLM-L6-v2
steps: 30
batch_size: 8
learning_rate: 2e-4
held_out: 48
seed: 0

# Hydra would otherwise write beside the code, which may be read-only.
defaults:
  - _self_
  - override hydra/job_logging: stdout
hydra:
  output_subdir: null
  run: {dir: .}
