# Data-parallel PyTorch on data that a Cargo program serves. The two training roles have different images.
version: 1
name: torch
params:
  base: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
  processes: 1
  steps: 40

workspaces:
  trainer: {path: trainer}
  generator:
    path: generator
    cargo: {static: true}

jobs:
  train:
    framework: torch
    defaults:
      image: ${{ params.base }}
      workspaces: [trainer]
      command: [torchrun, train.py, "--steps=${{ params.steps }}"]
      env: {DATA_PORT: 7311}
    roles:
      - name: master
        workspaces: [trainer, generator]
      - name: worker
        replicas: 2
        processes: ${{ params.processes }}
      - name: data
        helper: true
        image: scratch
        workspaces: [generator]
        command: [generator, serve]
