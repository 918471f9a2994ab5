# Python code with a native dependency, which lies in a layer that editing the code does not touch.
version: 1
name: python
params: {base: "python:3.11-slim"}

workspaces:
  report:
    path: report
    python: {requirements: requirements.txt}

jobs:
  report:
    roles:
      - name: writer
        image: ${{ params.base }}
        workspaces: [report]
        command: [python3, report.py]
