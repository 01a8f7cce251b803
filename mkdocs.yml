site_name: tfdist
site_description: "Keras model.fit on whatever hardware is there: the same model, faster."
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
nav:
  - Getting started: index.md
  - Coming from tf.distribute or Horovod: migrating.md
  - Training:
      - interface.md
      - same-model.md
      - many-models.md
      - checkpoints.md
      - kaggle-and-colab.md
      - mesh.md
      - mpirun.md
      - large-models.md
      - planning.md
      - gpt.md
      - troubleshooting.md
  - Survival analysis:
      - survival.md
      - survival-keras.md
      - tables.md
      - command-line.md
  - Look-up:
      - reference.md
      - benchmarks.md
      - architecture.md
