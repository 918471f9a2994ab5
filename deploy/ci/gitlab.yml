# Copy into .gitlab-ci.yml, and replace PODWRIGHT_GIT_URL.
# KUBECONFIG is a CI/CD variable of type File, whose user has the rights of deploy/rbac.yaml.
# The project's own registry needs no login step: Podwright reads CI_REGISTRY_USER and CI_REGISTRY_PASSWORD.
train:
  image: rust:1
  # The default is one hour. The runner has a limit too; for a run that outlasts it, add --detach.
  timeout: 24h
  variables:
    PODWRIGHT_BACKEND: kubernetes
    PODWRIGHT_NAMESPACE: training
    PODWRIGHT_REGISTRY: $CI_REGISTRY_IMAGE
  # A retried job attaches to its live run.
  retry:
    max: 2
    when: runner_system_failure
  before_script:
    - apt-get update && apt-get install -y jq
    - cargo install --locked --git PODWRIGHT_GIT_URL podwright
  script:
    - podwright run --locked
  # A runner may kill a cancelled job without a signal that Podwright could act on.
  after_script:
    - |
      if [ "$CI_JOB_STATUS" = canceled ]; then
        workflow=$(podwright validate --json | jq -r .workflow)
        podwright status --json |
          jq -r --arg workflow "$workflow" --arg commit "$CI_COMMIT_SHA" \
            '.runs[] | select(.workflow == $workflow and .git.commit == $commit) | .run' |
          xargs -r -n 1 podwright cancel
      fi
