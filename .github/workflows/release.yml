# A tag such as swiglu-v0.1.0 publishes that one package: see docs/releasing.md.
name: release

on:
  push:
    tags: ["*-v[0-9]*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # earlier golden hashes are compared
      - uses: astral-sh/setup-uv@v6
      - name: Build the sdist, and the wheels from it
        run: |
          name="${GITHUB_REF_NAME%-v*}"
          if [ "$name" = core ]; then
            uv build --out-dir dist shared
          elif [ ! -d "packages/$name/csrc" ]; then
            uv build --out-dir dist "packages/$name"
          else
            uv build --sdist --out-dir dist "packages/$name"
            uvx cibuildwheel --output-dir dist dist/*.tar.gz
          fi
        env:
          CIBW_BUILD: cp311-manylinux_x86_64 cp312-manylinux_x86_64 cp313-manylinux_x86_64
          CIBW_MANYLINUX_X86_64_IMAGE: manylinux_2_28
          # CUDA 12, which older drivers also run.
          CIBW_BEFORE_ALL: >-
            dnf install --assumeyes dnf-plugins-core &&
            dnf config-manager --add-repo
            https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo &&
            dnf install --assumeyes cuda-nvcc-12-8 cuda-cudart-devel-12-8
          CIBW_ENVIRONMENT: SAMEBITS_CUDA=on CUDACXX=/usr/local/cuda-12.8/bin/nvcc
          # matmul's CPU kernel must share torch's OpenMP threads, so no copy is bundled.
          CIBW_REPAIR_WHEEL_COMMAND: auditwheel repair --exclude libgomp.so.1 -w {dest_dir} {wheel}
      - run: python3 tools/release.py "$GITHUB_REF_NAME" --wheels dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: |
            dist/*.whl
            dist/*.tar.gz

  # The gpu workflow tests another compiler's code, so the wheels have to prove themselves.
  prove:
    needs: build
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - if: hashFiles('dist/*-cp312-*.whl') != '' # the others have no kernel
        run: |
          uv venv --no-project --python 3.12
          uv pip install --no-sources ./shared dist/*-cp312-*.whl
          .venv/bin/python tools/audit.py
          .venv/bin/samebits check --backend cuda

  publish:
    needs: prove
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write # trusted publishing
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
