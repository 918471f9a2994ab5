# The workflow of the stored runs. Its ranks borrow the machine's shell, so that the image is the same everywhere.
version: 1
name: stored
storage: {hostPath: {path: /tmp/podwright-released, type: DirectoryOrCreate}}
workspaces:
  assets: {path: assets}
jobs:
  prepare:
    defaults: &defaults
      image: scratch
      platform: linux/amd64
      workspaces: [assets]
      env: {PATH: /usr/bin:/bin, WHO: "${{ role }} ${{ index }} of ${{ size }}"}
      volumes:
        - {hostPath: {path: /usr}, mountPath: /usr, readOnly: true}
        - {hostPath: {path: /bin}, mountPath: /bin, readOnly: true}
        - {hostPath: {path: /lib}, mountPath: /lib, readOnly: true}
        - {hostPath: {path: /lib64}, mountPath: /lib64, readOnly: true}
    roles:
      - {name: shard, command: 'cp words.txt "${{ output }}"; echo "$WHO prepared"'}
  train:
    needs: [prepare]
    framework: torch
    timeout: 1h
    defaults: *defaults
    roles:
      - name: worker
        replicas: 2
        command: 'echo "$WHO read $(cat "${{ jobs.prepare.output }}/words.txt")" | tee "${{ output }}/$RANK.txt"'
  broken:
    restarts: 1
    defaults: *defaults
    roles:
      - {name: worker, command: 'echo "$WHO fails in attempt $PODWRIGHT_ATTEMPT" | tee "${{ output }}/log.txt"; exit 3'}
  live:
    restarts: 1
    defaults: *defaults
    roles:
      - name: worker
        command: 'echo "$WHO is in attempt $PODWRIGHT_ATTEMPT" | tee "${{ output }}/log.txt"; [ "$PODWRIGHT_ATTEMPT" = 2 ] || exec sleep 600'
