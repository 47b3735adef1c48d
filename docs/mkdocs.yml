site_name: samebits
docs_dir: ../.ci  # any folder: tools/manual.py supplies the pages
site_dir: ../build/site
strict: true
use_directory_urls: false
hooks: [../tools/manual.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]
extra_css: [docs/site.css]
markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - sane_lists
  - tables
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warnings: false  # a strict build would reject "q, k: ..." in Args
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 90
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: |
  CHANGELOG.md
  /shared/README.md
nav:  # tools/manual.py adds the API reference
  - Start:
      - Overview: README.md
      - docs/installing.md
      - docs/promises.md
      - docs/benchmarks.md
  - Train:
      - TRL with vLLM: docs/trl.md
      - verl: docs/verl.md
      - Diffusion RL: docs/diffusion-rl.md
      - docs/troubleshooting.md
  - Models and engines:
      - Language models: packages/models/README.md
      - vLLM: packages/vllm/README.md
      - docs/diffusion.md
      - docs/rl-scheduler.md
      - docs/integrations.md
  - Operators:
      - matmul: packages/matmul/README.md
      - attention: packages/attention/README.md
      - linattn:
          - Delta rules: packages/linattn/README.md
          - docs/causal-conv1d.md
      - norm: packages/norm/README.md
      - moe: packages/moe/README.md
      - swiglu: packages/swiglu/README.md
      - logprob:
          - Log-probs: packages/logprob/README.md
          - docs/sample.md
          - docs/linear-logprob.md
          - docs/shards.md
      - adaln: packages/adaln/README.md
      - sigma-h3: packages/sigma-h3/README.md
  - Check:
      - docs/cli.md
      - docs/backends.md
      - docs/testing.md
  - Contribute:
      - docs/architecture.md
      - docs/numerics.md
      - docs/hopper.md
      - docs/matmul-kernels.md
      - docs/attention-kernels.md
      - docs/linattn-kernels.md
      - docs/adding-an-operator.md
      - docs/releasing.md
