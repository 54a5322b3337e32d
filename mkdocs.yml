site_name: jmmd
theme:
  name: material
  font: false
nav:
  - Getting started: index.md
  - Concepts: concepts.md
  - Which kernel, which test?: choosing.md
  - How much changed: size.md
  - Subjects, strata, series and many samples: designs.md
  - Dependence and contexts: dependence.md
  - Densities and subsets: family.md
  - Checking and thinning a sampler: sampler.md
  - Streams: streams.md
  - JAX pipelines: pipelines.md
  - Training and evaluation: training.md
  - Fitting a simulator: simulator.md
  - Scale and accelerators: scale.md
  - Learning a kernel: tuning.md
  - Command line: cli.md
  - Monitoring files: monitor.md
  - Tables and files: tables.md
  - Mathematics: mathematics.md
  - Coming from another library: coming-from.md
  - Figures: figures.md
  - Limits: limits.md
  - Upgrading: upgrading.md
  - API reference: api.md
  - Contributing: contributing.md
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}  # kernels get their __init__ when they are defined
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
