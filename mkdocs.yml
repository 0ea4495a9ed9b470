site_name: sonnx_q
site_dir: build/site
use_directory_urls: false  # so that the links work in a browser that opens the files
exclude_docs: "*.py"
hooks: [tools/mkdocs_hook.py]
watch: [README.md]

theme:
  name: material
  font: false  # the theme's fonts would come from another host
  features: [content.code.copy, navigation.indexes, navigation.sections, navigation.tabs, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [reference/style.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }  # GitHub's anchors

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/language-model.md
      - tutorials/vision.md
      - tutorials/finetuning.md
  - Guide:
      - Running: [running.md, onnxruntime.md, generation.md, cli.md, performance.md, operators.md]
      - Quantizing: [quantization.md, language-quantization.md, targets.md, compare.md]
      - Training: [framework.md, finetuning.md, distributed.md, export.md, singa.md]
      - Other tools: [qdq-utils.md, autocast.md, pack.md]
  - Reference:
      - reference/index.md
      - Running and quantizing:
          - reference/sonnx_q.md
          - reference/generation.md
          - reference/report.md
          - reference/ort.md
      - Training:
          - reference/sonnx.md
          - reference/layer.md
          - reference/model.md
          - reference/opt.md
          - reference/autograd.md
          - reference/tensor.md
          - reference/initializer.md
          - reference/device.md
          - reference/module.md
          - reference/singa_wrap.md
      - Other tools:
          - qdq_utils: reference/qdq_utils.md
          - reference/autocast.md
          - reference/pack.md
  - Internals: [architecture.md, kernels.md, adding-operators.md]
