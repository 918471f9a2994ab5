# Three JAX processes, each on a machine of its own, add up a number from each.
version: 1
name: jax
params: {base: "nvcr.io/nvidia/jax:24.10-py3"}

workspaces:
  code: {path: code}

jobs:
  sum:
    framework: jax
    spread: true
    roles:
      - name: worker
        replicas: 3
        image: ${{ params.base }}
        workspaces: [code]
        command: [python3, total.py]
