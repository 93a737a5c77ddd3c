site_name: cmfjax
site_description: Teach a model a new skill in JAX and prove what it left unchanged.
use_directory_urls: false # so that site/index.html works without a server

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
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
  - Start:
      - Tutorial: tutorial.md
      - concepts.md
  - Teach:
      - data.md
      - teaching.md
      - labels.md
      - Chat and tools: chat.md
      - tables.md
  - Put into service:
      - serving.md
      - lifecycle.md
      - growing.md
      - ci.md
      - audit.md
  - Use the parts:
      - jax.md
      - guard.md
      - views.md
      - dueling.md
      - traces.md
      - replay.md
  - Reference:
      - performance.md
      - datasets.md
      - gates.md
      - models.md
      - engine.md
      - kernels.md
      - formats.md
      - architecture.md
      - upstream.md
      - API:
          - api/teach.md
          - api/improve.md
          - api/data.md
          - api/routing.md
          - api/gates.md
          - api/skills.md
          - api/testing.md
          - api/model.md
          - api/cmf.md
          - api/training.md
          - api/strict.md
          - api/dueling.md
          - api/replay.md
          - api/trace.md
          - api/kernels.md
          - api/devices.md
          - api/errors.md
