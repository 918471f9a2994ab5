# MPI over ssh on three machines. With `--set slots=0`, rank 0 only launches.
version: 1
name: mpi
params:
  base:        # an image with Open MPI, sshd and mpi4py
  slots: 1

workspaces:
  code: {path: code}

jobs:
  sum:
    framework: mpi
    spread: true
    defaults:
      image: ${{ params.base }}
      workspaces: [code]
      env: {SCALE: 10}
    roles:
      - name: launcher
        processes: ${{ params.slots }}
        command: [mpirun, python3, total.py]
      - {name: worker, replicas: 2, processes: 2}
