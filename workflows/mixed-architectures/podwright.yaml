# One job on amd64 and arm64 nodes: the program is compiled once for each, and each rank gets its own.
version: 1
name: mixed-architectures
params: {base: "debian:12-slim"}

workspaces:
  hello:
    path: hello
    cargo: {static: true}   # needs Rust's target for each platform

jobs:
  hello:
    roles:
      - name: worker
        replicas: 3
        image: ${{ params.base }}
        platform: linux/amd64
        workspaces: [hello]
        command: [hello]
        overrides:
          - {index: 2, platform: linux/arm64}
