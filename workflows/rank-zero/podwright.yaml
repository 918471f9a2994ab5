# Rank 0 computes like any other, but it alone runs on the node that has the checkpoints' disk.
version: 1
name: rank-zero
params: {base: "busybox:stable", storageNode: node3}

jobs:
  train:
    roles:
      - name: worker
        replicas: 3
        image: ${{ params.base }}
        command: echo "rank ${{ rank }} of ${{ size }} computes"
        overrides:
          - index: 0
            node: ${{ params.storageNode }}
            tolerations: [{key: storage, operator: Exists}]
            labels: {writes-checkpoints: true}
