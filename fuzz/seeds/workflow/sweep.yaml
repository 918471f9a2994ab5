#--matrix seed=1,2
version: 1
name: sweep
params: {n: 2}
jobs:
  train:
    matrix: {lr: [0.1, 1e-3, "a, b"], seed: null}
    maxParallel: ${{ params.n }}
    roles:
      - {name: r, image: i, replicas: "${{ matrix.seed }}", command: [x, "${{ matrix.lr }}"]}
  eval:
    needs: [train]
    matrix:
      - {lr: 0.1, seed: 1}
      - {lr: 1e-3, seed: 2}
    roles:
      - {name: r, image: i, command: x, env: {A: "${{ jobs.train.values.loss }} ${{ jobs.train.output }}"}}
  pick:
    needs: eval
    roles:
      - {name: r, image: i, command: [x, "${{ jobs.eval.cells }}"]}
