# A tag such as swiglu-v0.1.0 publishes that one package: see docs/releasing.md.
name: release

on:
  push:
    tags: ["*-v[0-9]*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # earlier golden hashes are compared
      - uses: ./.github/actions/tools
        with:
          cuda: "12.8" # older drivers also run it
      - name: Build the sdist, and the wheels from it
        run: |
          name="${GITHUB_REF_NAME%-v*}"
          if [ "$name" = core ]; then
            uv build --out-dir dist shared
          elif [ ! -d "packages/$name/csrc" ]; then
            uv build --out-dir dist "packages/$name"
          else
            uv build --sdist --out-dir dist "packages/$name"
            uvx cibuildwheel==4.4.0 --output-dir dist dist/*.tar.gz
          fi
        env:
          CIBW_BUILD: cp311-manylinux_x86_64 cp312-manylinux_x86_64 cp313-manylinux_x86_64
          # Each cibuildwheel pins this name to one digest: for 4.4.0, the image 2026.12.09-1.
          CIBW_MANYLINUX_X86_64_IMAGE: manylinux_2_28
          # nvcc 12.8 refuses a GCC above 14, so that one is named, whatever the image prefers.
          CIBW_BEFORE_ALL: dnf install --assumeyes gcc-toolset-14-gcc-c++
          # The runner's files are under /host in the container.
          CIBW_ENVIRONMENT: >-
            SAMEBITS_CUDA=on
            CUDACXX=/host${{ env.CUDACXX }}
            CUDAHOSTCXX=/opt/rh/gcc-toolset-14/root/usr/bin/g++
            CXX=/opt/rh/gcc-toolset-14/root/usr/bin/g++
          # The CPU kernels must share torch's OpenMP threads, so no copy is bundled.
          CIBW_REPAIR_WHEEL_COMMAND: auditwheel repair --exclude libgomp.so.1 -w {dest_dir} {wheel}
      - run: python3 tools/release.py "$GITHUB_REF_NAME" --wheels dist/*.whl
      - uses: actions/upload-artifact@v7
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
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v7
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      # The packages that it needs come from PyPI, so this fails if they aren't released yet.
      # The audit allows no spill, which holds for the Triton of this torch.
      - name: Install the wheel as a user would
        run: |
          shopt -s nullglob
          uv venv --no-project --python 3.12
          uv pip install --no-config --no-sources "torch==2.11.*" dist/*-{cp312-*,py3-none-any}.whl
      - name: Run it
        run: |
          source .venv/bin/activate
          case "${GITHUB_REF_NAME%-v*}" in
            core) samebits --help ;;
            models) uv pip install --no-config transformers && samebits drift --device cuda ;;
            vllm) python -c "import samebits.vllm.served.model" && samebits drift --device cuda ;;
            *) python tools/audit.py && samebits check --backend cuda ;;
          esac

  publish:
    needs: prove
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write # trusted publishing
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
