site_name: capsjax
site_description: Capsule networks for JAX
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Tour: index.md
  - Guides:
      - Your own images: own-images.md
      - Data: data.md
      - Training: training.md
      - Segmentation: segmentation.md
      - Signals, volumes and numbers: signals.md
      - Capsules that turn: turning.md
      - Scaling: scaling.md
      - Using a model: using.md
      - In your own model: own-models.md
      - Bringing trained weights: porting.md
      - FAQ: faq.md
  - Reference:
      - Routing rules: rules.md
      - API: api.md
      - Predicting without capsjax: without-capsjax.md
      - The run folder: run-folder.md
      - Performance: performance.md
      - Results: results.md
      - Studies: studies.md
      - Architecture: architecture.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            filters: ["!^_", "^__call__$"]
            docstring_options:
              warn_unknown_params: false
