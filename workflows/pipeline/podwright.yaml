# Prepares data, trains at four learning rates, picks the best by its loss, and evaluates that one.
# Each job has a workspace of its own, so editing one step runs only that step and those after it.
#
#   podwright wait "$(podwright submit --backend kubernetes)"
#   podwright submit --backend kubernetes --matrix lr=0.0001,0.003,0.1,30,0.03    # trains once more
version: 1
name: pipeline
params:
  base: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
  steps: 300
storage: {persistentVolumeClaim: {claimName: outputs}}

workspaces:
  prepare: {path: prepare}
  train: {path: train}
  pick: {path: pick}
  evaluate: {path: evaluate}

jobs:
  prepare:
    roles:
      - name: main
        image: ${{ params.base }}
        workspaces: [prepare]
        command: [python, prepare.py, "${{ output }}"]

  train:
    needs: [prepare]
    matrix: {lr: [0.0001, 0.003, 0.1, 30]}
    maxParallel: 2
    roles:
      - name: main
        image: ${{ params.base }}
        workspaces: [train]
        command:
          - python
          - train.py
          - --data=${{ jobs.prepare.output }}
          - --lr=${{ matrix.lr }}
          - --steps=${{ params.steps }}
          - --output=${{ output }}

  pick:
    needs: [train]
    roles:
      - name: main
        image: ${{ params.base }}
        workspaces: [pick]
        command: [python, pick.py, "${{ jobs.train.cells }}"]

  evaluate:
    needs: [prepare, pick]
    roles:
      - name: main
        image: ${{ params.base }}
        workspaces: [evaluate]
        command: [python, evaluate.py, "${{ jobs.prepare.output }}", "${{ jobs.pick.values.model }}"]
