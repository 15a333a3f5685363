site_name: varpath
site_description: Parts of JAX and Flax variable trees, by path.
use_directory_urls: false  # So that site/index.html opens without a server.
theme:
  name: readthedocs
  highlightjs: false  # It would load from a CDN; Pygments does the job at build time.
extra_css: [style.css]
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Training:
      - Paths and selectors: selectors.md
      - Weights and other roles: roles.md
      - Training recipes: recipes.md
      - Resets: resets.md
      - The flat view: flat-view.md
      - Sharded models: sharding.md
  - Results:
      - Measuring: measuring.md
      - Logging: logging.md
      - JSON: json.md
  - Units:
      - Pruning: units.md
      - Scoring and recycling units: scores.md
      - Shipping a pruned model: shipping.md
      - How sets are found: sets.md
      - Inside a leaf: inside-a-leaf.md
  - Checkpoints:
      - Loading checkpoints: loading.md
      - Porting a model: porting.md
      - Saving checkpoints: saving.md
      - Copying between trees: copying.md
  - Reference:
      - API reference: api.md
      - Coming from other tools: migrating.md
      - Upgrading: upgrading.md
      - Performance: performance.md
      - Architecture: architecture.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true, pygments_style: default}
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_", "^__call__$"]
