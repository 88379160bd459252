site_name: misclick
site_description: Tells when a computer-use agent is about to click the wrong thing.
# With plain .html links, the built site also opens from a directory.
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
extra_css: [style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false

nav:
  - index.md
  - Get started:
      - quickstart-benchmark.md
      - quickstart-guard.md
      - concepts.md
  - Benchmarking:
      - capture.md
      - records.md
      - inspect.md
      - report.md
      - datasets.md
      - models.md
      - api-models.md
      - extending.md
  - Guarding:
      - guard.md
      - proxy.md
      - browser.md
      - service.md
      - monitoring.md
      - gate.md
      - harvest.md
  - Theory:
      - methods.md
      - protocol.md
      - evidence.md
      - certificate.md
  - Reference:
      - reference.md
      - commands.md
      - formats.md
      - runs.md
      - performance.md
      - demo-agent.md
      - architecture.md
