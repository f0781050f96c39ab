site_name: echotorch
site_description: Left-ventricle contours, ejection fraction and strain from echocardiography, on PyTorch
site_dir: out/site
use_directory_urls: false  # so that the pages open from the disk
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # the pages ask no other host for anything
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette: {primary: blue grey, accent: teal}

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            allow_inspection: false  # the source is read, so torch is not imported
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^get_modules$", "!^attach_values$"]
            heading_level: 3
            line_length: 76
            members_order: source
            merge_init_into_class: true
            preload_modules: [echotorch_kernels]
            separate_signature: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Overview: index.md
  - Tutorials:
      - tutorials/one-loop.md
      - tutorials/cohort.md
      - tutorials/engine.md
  - Measuring:
      - segmentation.md
      - analysis.md
      - tracking.md
      - streaming.md
      - module.md
      - batch.md
      - review.md
      - inputs.md
      - dicom-outputs.md
  - Models:
      - model-card.md
      - training.md
      - datasets.md
      - simulator.md
      - toolkit.md
  - Methods:
      - method.md
      - engine.md
      - registration.md
      - descriptors.md
      - theses.md
      - benchmarks.md
  - Reference:
      - reference/echotorch.md
      - reference/kernels.md
      - CONTRIBUTING.md
