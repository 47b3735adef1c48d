# Needs a self-hosted runner with a Hopper GPU, nvcc and compute-sanitizer. Pull requests don't start
# it, since they would run a stranger's code there.
name: gpu

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu

jobs:
  hopper:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    env:
      SAMEBITS_CUDA: "on"
    steps:
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v7
      - run: uv run nox -s gpu-tests -- -n 8
      - run: uv run nox -s vllm -- --gpu
      - run: uv run nox -s sanitize -- -n 8
      - run: uv run nox -s soak
