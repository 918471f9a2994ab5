# Three ways to give each worker a machine of its own.
version: 1
name: placement
params: {base: "busybox:stable", first: node1, second: node2}

jobs:
  by-name:
    defaults: &worker
      image: ${{ params.base }}
      command: echo "rank $PODWRIGHT_RANK is placed" && sleep 2
    roles:
      - name: worker
        nodes: ["${{ params.second }}", "${{ params.first }}"]
  apart:
    spread: true
    defaults: *worker
    roles:
      - {name: worker, replicas: 3}
  alone:
    needs: [by-name, apart]
    exclusive: true
    defaults: *worker
    roles:
      - {name: worker, replicas: 2}
