version: 1
name: shared
workspaces:
  drawn: {path: drawn, script: {command: [./build], outputs: [drawn.txt]}, share: true}
jobs:
  train:
    roles:
      - {name: worker, image: scratch, platform: linux/amd64, workspaces: [drawn], command: [cat, drawn.txt]}
