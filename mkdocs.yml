site_name: Meshloom
theme:
  name: readthedocs
  highlightjs: false  # It would load from another site.
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
  links:
    not_found: info  # Pages also link to the repository's files, which the tests check.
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
            inherited_members: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/fine-tune.md
      - guides/warm-start.md
      - guides/too-large.md
      - guides/wrong-number.md
      - guides/cluster.md
      - doctor.md
      - embeddings.md
      - guides/from-pytorch.md
      - pytorch.md
      - from-tensorflow.md
  - Topics:
      - loop.md
      - update-sharding.md
      - layouts.md
      - pipelines.md
      - kernels.md
      - precision.md
      - planning.md
      - feeds.md
      - checkpoints.md
      - clusters.md
      - recovery.md
      - variables.md
      - topology.md
      - models.md
      - train.md
      - data.md
  - Reference:
      - api.md
      - reference.md
      - checkpoint-format.md
      - benchmarks.md
      - compiler.md
      - architecture.md
