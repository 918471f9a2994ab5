# Worker 2 has another image and another setting than its siblings.
version: 1
name: one-worker-differs
params: {base: "busybox:stable", other: "debian:stable-slim"}

workspaces:
  code: {path: code}

jobs:
  show:
    roles:
      - name: worker
        replicas: 3
        image: ${{ params.base }}
        workspaces: [code]
        command: [sh, show.sh]
        env: {BATCH: 64}
        overrides:
          - index: 2
            image: ${{ params.other }}
            env: {BATCH: 16}
