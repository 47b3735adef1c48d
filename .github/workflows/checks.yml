name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 30
    steps:
      - run: apt-get update && apt-get install --yes git python3-dev python3-pip
      - uses: actions/checkout@v4
      - run: .ci/run
