# Two roles and two workspaces. It needs no network: the images are built on `scratch`.
version: 1
name: quickstart
params: {workers: 2}

workspaces:
  tally:
    path: tally
    cargo: {static: true}
  words:
    path: words

jobs:
  count:
    defaults: {image: scratch}
    roles:
      - name: leader
        workspaces: [tally]
        command: [tally, collect]
      - name: worker
        replicas: ${{ params.workers }}
        workspaces: [words, tally]
        command: [tally, count, poem.txt]
