# TensorFlow twice: all-reduce with one worker on each machine, then parameter servers as helpers.
version: 1
name: tensorflow
params: {base: "tensorflow/tensorflow:2.18.0"}

workspaces:
  code: {path: code}

jobs:
  mirrored:
    framework: tensorflow
    spread: true
    defaults: &defaults
      image: ${{ params.base }}
      workspaces: [code]
      env: {TF_CPP_MIN_LOG_LEVEL: 2}
    roles:
      - {name: worker, replicas: 3, command: [python3, mirrored.py]}
  served:
    needs: [mirrored]
    framework: tensorflow
    defaults: {<<: *defaults, command: [python3, served.py]}
    roles:
      - {name: chief}
      - {name: worker, helper: true}
      - {name: ps, helper: true}
