name: tools
description: Gives a hosted runner uv, micromamba and nvcc, and room for torch.

inputs:
  cuda:
    description: The CUDA release whose nvcc goes into CUDACXX.
    required: true

runs:
  using: composite
  steps:
    # torch with its CUDA libraries takes 7 GB, and vLLM brings a second one.
    - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      shell: bash
    - uses: astral-sh/setup-uv@v7
      with:
        enable-cache: false
    - id: toolkit
      uses: mamba-org/setup-micromamba@v3
      with:
        environment-name: cuda
        create-args: cuda-nvcc-impl cuda-version=${{ inputs.cuda }}
        init-shell: none
    - run: echo "CUDACXX=$TOOLKIT/bin/nvcc" >>"$GITHUB_ENV"
      shell: bash
      env:
        TOOLKIT: ${{ steps.toolkit.outputs.environment-path }}
