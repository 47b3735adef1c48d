site_name: samebits
docs_dir: ../.ci  # any folder: tools/manual.py supplies the pages
site_dir: ../build/site
strict: true
use_directory_urls: false
hooks: [../tools/manual.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [docs/site.css]
markdown_extensions: [pymdownx.superfences, tables, { toc: { permalink: true } }]
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: |
  CHANGELOG.md
  /shared/README.md
nav:
  - Start: README.md
  - Whole models: packages/models/README.md
  - vLLM: packages/vllm/README.md
  - docs/diffusion.md
  - docs/promises.md
  - docs/benchmarks.md
  - docs/integrations.md
  - Operators:
      - logprob: packages/logprob/README.md
      - docs/sample.md
      - docs/linear-logprob.md
      - docs/shards.md
      - linattn: packages/linattn/README.md
      - docs/causal-conv1d.md
      - matmul: packages/matmul/README.md
      - attention: packages/attention/README.md
      - moe: packages/moe/README.md
      - norm: packages/norm/README.md
      - swiglu: packages/swiglu/README.md
      - adaln: packages/adaln/README.md
      - sigma-h3: packages/sigma-h3/README.md
      - docs/rl-scheduler.md
  - Reference:
      - docs/installing.md
      - docs/backends.md
      - docs/cli.md
      - docs/testing.md
  - Development:
      - docs/architecture.md
      - docs/numerics.md
      - docs/hopper.md
      - docs/attention-kernels.md
      - docs/linattn-kernels.md
      - docs/matmul-kernels.md
      - docs/adding-an-operator.md
      - docs/releasing.md
