version: 1
name: seed
workspaces:
  code:
    path: seeds/project
    files: git
    include: [gen/, "*.so"]
    python: {extras: [gpu], groups: [train], provided: [torch]}
jobs:
  train:
    restarts: {failures: 2, disruptions: 20, fatalExitCodes: [2]}
    stopGrace: 2m
    stallTimeout: 15m
    priorityClass: low
    defaults:
      image: {from: base, apt: [ffmpeg, git=1:2.39], run: ["pip install x"]}
      entrypoint: image
      passEnv: [TOKEN]
    roles:
      - {name: a, workspaces: code}
      - name: b
        helper: true
        restarts: 5
        image: {dockerfile: seeds/project/Dockerfile, context: seeds, target: train, args: {CUDA: "12.4"}}
