name: checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  PACKAGES: g++ git python3-dev python3-pip

jobs:
  cpu:
    runs-on: ubuntu-latest
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 90
    steps:
      - run: apt-get update && xargs apt-get install --yes <<<"$PACKAGES"
        shell: bash
      - uses: actions/checkout@v4
      - run: .ci/run

  workflows:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: docker://rhysd/actionlint:1.7.7

  cells:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - id: list
        run: |
          sessions=$(uvx nox --list --json --sessions matrix installs | jq -c 'map(.session)')
          echo "sessions=$sessions" >>"$GITHUB_OUTPUT"

  matrix:
    needs: cells
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.cells.outputs.sessions) }}
    runs-on: ubuntu-latest
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 60
    steps:
      - run: apt-get update && xargs apt-get install --yes <<<"$PACKAGES"
        shell: bash
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: git config --global --add safe.directory '*' && uvx nox --sessions "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
