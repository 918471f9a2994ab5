# Uses every setting of version 0.1.0, but the builders whose results depend on the machine's tools.
# Only the runs' names and the images' digests matter, so a run may fail.
version: 1
name: settings
params: {lr: 0.01, workers: 3}
storage: {persistentVolumeClaim: {claimName: runs}}
kubernetes: {serviceAccount: default, imagePullSecrets: [pull], supervisorImage: localhost:5001/released/supervisor:1}
workspaces:
  code: {path: code, exclude: [notebooks/]}
  assets: {path: assets, dest: /opt/assets, owner: "1000:2000"}
  tools:
    path: tools
    script: {command: [./build], outputs: [out], tools: [seq]}
    env: {GREETING: hello}
    passEnv: [PASSED]
    inputs: [extra]
    share: false
jobs:
  fewest:
    startTimeout: 1s
    roles:
      - {name: only, image: "oci:base", command: ["true"]}
  most:
    framework: torch
    restarts: 1
    timeout: 1h30m
    startTimeout: 1s
    cache: false
    spread: true
    exclusive: true
    defaults:
      image: "oci:base"
      workspaces: [code, assets]
      command: [echo, "--lr=${{ params.lr }}", "${{ rank }}/${{ size }}", "${{ leader }}:${{ port }}", "$${{ kept }} $HOME"]
      env: {OUT: "${{ output }}", WHO: "${{ role }}-${{ index }}", NUMBER: 007, DROPPED: x}
      labels: {team: vision}
      annotations: {example.com/note: "é, \"quoted\""}
      nodeSelector: {pool: gpu}
      resources: {cpu: 500m, memory: 64Mi}
      tolerations: [{key: gpu, operator: Exists}]
      secrets: [tokens]
    roles:
      - name: server
        helper: true
        image: scratch
        platform: linux/amd64
        workspaces: [tools]
        workingDir: out
        command: echo serving
      - name: master
        processes: 2
        resources: {gpu: 1, example.com/device: 2}
        volumes: [{emptyDir: {medium: Memory}, mountPath: /scratch, name: scratch, subPath: a, readOnly: false}]
        pod: {metadata: {labels: {from: pod}}, spec: {containers: [{name: main, imagePullPolicy: Always}]}}
      - name: worker
        replicas: ${{ params.workers }}
        overrides:
          - {index: 0, node: node1, env: {DROPPED: null}, tolerations: [{key: storage, operator: Exists}]}
          - {index: 1-2, workingDir: /opt/assets}
  placed:
    framework: tensorflow
    startTimeout: 1s
    roles:
      - {name: worker, nodes: [node1, node2], image: "docker-archive:base.tar", workspaces: [code], command: [./start]}
  jax:
    framework: jax
    startTimeout: 1s
    roles:
      - {name: worker, image: scratch, platform: linux/amd64, workspaces: [assets, code], command: ["true"]}
  mpi:
    framework: mpi
    startTimeout: 1s
    roles:
      - {name: worker, image: "oci:base", workspaces: [assets], command: ["true"]}
  volcano:
    gang: {scheduler: volcano, queue: research}
    roles: &one
      - {name: worker, image: "oci:base", command: ["true"]}
  coscheduling:
    gang: {scheduler: coscheduling, schedulerName: second}
    roles: *one
  kueue:
    gang: {scheduler: kueue, queue: research}
    roles: *one
