# Copy to .github/workflows/train.yml, and replace OWNER, PROJECT and PODWRIGHT_GIT_URL.
# The secret KUBECONFIG holds a kubeconfig whose user has the rights of deploy/rbac.yaml.
name: train

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read
  packages: write

env:
  PODWRIGHT_BACKEND: kubernetes
  PODWRIGHT_NAMESPACE: training
  PODWRIGHT_REGISTRY: ghcr.io/OWNER/PROJECT # in lower case

jobs:
  train:
    runs-on: ubuntu-latest
    # The most that a hosted runner allows. For a run that outlasts it, add --detach.
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4

      - name: Install Podwright
        run: cargo install --locked --git PODWRIGHT_GIT_URL podwright

      - name: Log in to the cluster
        env:
          CONTENTS: ${{ secrets.KUBECONFIG }}
        run: |
          umask 077
          printf '%s\n' "$CONTENTS" > "$RUNNER_TEMP/kubeconfig"
          echo "KUBECONFIG=$RUNNER_TEMP/kubeconfig" >> "$GITHUB_ENV"

      # A retried job attaches to its live run. `exec` lets a cancellation's signal reach Podwright.
      - name: Train
        env:
          PODWRIGHT_REGISTRY_USERNAME: ${{ github.actor }}
          PODWRIGHT_REGISTRY_PASSWORD: ${{ secrets.GITHUB_TOKEN }}
        run: exec podwright run --locked

      # The signal leaves a run that a retry only attached to, and its clean-up may be cut short.
      - name: Cancel this commit's runs
        if: cancelled()
        run: |
          workflow=$(podwright validate --json | jq -r .workflow)
          podwright status --json |
            jq -r --arg workflow "$workflow" --arg commit "$GITHUB_SHA" \
              '.runs[] | select(.workflow == $workflow and .git.commit == $commit) | .run' |
            xargs -r -n 1 podwright cancel
