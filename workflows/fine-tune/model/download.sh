#!/bin/sh
exec uv tool run --from huggingface-hub hf download sentence-transformers/all-MiniLM-L6-v2 --local-dir . \
  config.json model.safetensors tokenizer.json tokenizer_config.json
