name: How it runs on my GPU
description: A crash, wrong results or slow training on a GPU, or a card on which all went well.
body:
  - type: textarea
    id: report
    attributes:
      label: The doctor's report
      description: >-
        Run `yolotrain doctor --report report.json`, with the `--device` and `--cfg` that you train with, and paste or
        attach the file. It holds the system, the GPU, its driver and limits, and each check's result and time. It has
        no personal paths.
    validations:
      required: true
  - type: textarea
    id: command
    attributes:
      label: Your command and what it printed
      description: This may show your paths, so look it over.
      render: text
  - type: textarea
    id: expected
    attributes:
      label: What you expected
