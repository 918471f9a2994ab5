version: 1
name: seed
params: {lr: 0.01, workers: 3}
workspaces:
  code: {path: seeds, exclude: [a/], dest: /opt/a, owner: "1:1"}
jobs:
  first:
    roles:
      - &one {name: a, image: scratch, workspaces: [code], command: "echo $${{ x }}"}
  train:
    needs: [first]
    framework: torch
    timeout: 1h30m
    defaults: {image: base, command: [run, "${{ params.lr }} ${{ rank }} ${{ jobs.first.output }}"]}
    roles:
      - <<: *one
        resources: {cpu: 500m, memory: 1.5Gi, gpu: 1}
      - name: worker
        replicas: ${{ params.workers }}
        env:
          A: 007
          B: |
            é
        overrides:
          - {index: 0-1, node: n, env: {A: null}, tolerations: [{key: k}]}
          - {index: [0, 2], pod: {spec: {containers: [{name: main}]}}}
