site_name: torch_tfrecord
site_description: TFRecord, CSV and fixed-length record files as fast, exact PyTorch datasets
use_directory_urls: false  # so that the built site also opens from a disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.sections]

extra_css: [wide.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Jobs:
          - guides/reading.md
          - guides/preparing.md
          - guides/chains.md
          - guides/images.md
          - guides/sequences.md
          - guides/resuming.md
          - guides/trainers.md
          - guides/writing.md
          - guides/stores.md
          - guides/own-format.md
          - guides/speed.md
          - guides/examples.md
          - guides/migration.md
      - Ideas:
          - guides/shuffling.md
          - guides/distributed.md
          - guides/streams.md
  - Reference:
      - API:
          - reference/api/datasets.md
          - reference/api/specs.md
          - reference/api/chains.md
          - reference/api/loader.md
          - reference/api/writing.md
          - reference/api/errors.md
          - reference/api/trainers.md
          - reference/api/queues.md
      - Rules:
          - reference/formats.md
          - reference/csv.md
          - reference/limits.md
          - reference/index-file.md
          - reference/features.md
          - reference/batches.md
          - reference/chains.md
          - reference/epochs.md
          - reference/states.md
          - reference/trainers.md
          - reference/writing.md
          - reference/stores.md
          - reference/errors.md
          - reference/command.md
          - reference/performance.md
  - Development:
      - development/architecture.md
      - development/testing.md
