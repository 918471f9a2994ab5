version: 1
name: locked
workspaces:
  code: {path: code}
jobs:
  train:
    roles:
      - {name: worker, image: "localhost:5001/released/base:1", workspaces: [code], command: [./start]}
