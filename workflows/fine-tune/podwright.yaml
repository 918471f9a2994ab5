# Fine-tunes a small public model on two pods, from a uv workspace that knows nothing of Podwright.
version: 1
name: fine-tune
params:
  base: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
  steps: 30

workspaces:
  # Its sibling, packages/corpus, ships because the trainer depends on it.
  trainer:
    path: packages/trainer
    python: {provided: [torch, numpy]}
  # The weights are a layer of the image, so the pods need no route to a model hub.
  model:
    path: model
    script:
      command: [sh, download.sh]
      outputs: [config.json, model.safetensors, tokenizer.json, tokenizer_config.json]
    passEnv: [HF_TOKEN, HF_HUB_DISABLE_XET, HF_HUB_DOWNLOAD_TIMEOUT, HF_HUB_ETAG_TIMEOUT]

jobs:
  train:
    framework: torch
    roles:
      - name: worker
        replicas: 2
        image: ${{ params.base }}
        workspaces: [trainer, model]
        command: [fine-tune, model=../model, "steps=${{ params.steps }}"]
