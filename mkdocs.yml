site_name: cmfjax
site_description: Teach a model a new skill in JAX and prove what it left unchanged.
use_directory_urls: false # so that site/index.html works without a server

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]
extra_css: [site.css]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}
            filters: public
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_submodules: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/labels.md
      - tutorials/calls.md
      - tutorials/growing.md
  - Guides:
      - guides/teach.md
      - guides/data.md
      - guides/conversations.md
      - guides/serve.md
      - guides/update.md
      - guides/check.md
      - guides/export.md
      - guides/tables.md
      - guides/jax.md
      - guides/guard.md
      - guides/dueling.md
      - guides/replay.md
      - guides/traces.md
      - guides/devices.md
  - Explanations:
      - explanations/claim.md
      - explanations/gates.md
      - explanations/routing.md
      - explanations/engine.md
      - explanations/performance.md
      - explanations/architecture.md
      - explanations/upstream.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/models.md
      - reference/formats.md
      - reference/datasets.md
      - Python:
          - reference/api/teach.md
          - reference/api/improve.md
          - reference/api/data.md
          - reference/api/routing.md
          - reference/api/gates.md
          - reference/api/skills.md
          - reference/api/testing.md
          - reference/api/model.md
          - reference/api/cmf.md
          - reference/api/training.md
          - reference/api/strict.md
          - reference/api/dueling.md
          - reference/api/replay.md
          - reference/api/trace.md
          - reference/api/kernels.md
          - reference/api/devices.md
          - reference/api/errors.md
