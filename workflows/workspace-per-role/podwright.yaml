# Each role has its own code. The learner and the evaluator have the same, so they share one image.
version: 1
name: workspace-per-role
params: {base: "busybox:stable"}

workspaces:
  learner: {path: learner}
  actor: {path: actor}

jobs:
  learn:
    defaults:
      image: ${{ params.base }}
      command: [sh, main.sh]
    roles:
      - {name: learner, workspaces: [learner]}
      - {name: evaluator, workspaces: [learner]}
      - {name: actor, workspaces: [actor], replicas: 2}
