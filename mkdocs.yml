site_name: ppo_freeze
use_directory_urls: false # so that the built site also opens as files
hooks: [docs/hooks.py]
watch: [README.md, ppo_freeze]
extra_css: [docs/site.css]

theme:
  name: material
  font: false # the reader's own, so that nothing is fetched
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Home: README.md
  - Start: docs/start.md
  - Repair a policy for your robot:
      - From a deploy folder: docs/your-robot.md
      - A robot's log: docs/identify.md
      - docs/check.md
      - docs/fine-tuning.md
      - docs/policy-files.md
  - Make a clone reliable:
      - From demonstrations: docs/cloning.md
  - Work in your own code:
      - Freezing and optimizers: docs/freezing.md
      - docs/environments.md
  - Run at scale:
      - Runs, resuming and reports: docs/runs.md
      - GPUs, seeds and hosts: docs/scaling.md
  - Reference:
      - Commands and Python: docs/reference.md
      - docs/flags.md
      - docs/robot-keys.md
      - docs/performance.md
      - CHANGELOG.md
  - For contributors:
      - CONTRIBUTING.md
      - docs/architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
      extend_pygments_lang: [{ name: console, lang: sh }] # commands, with no prompts
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            heading_level: 3
            members: false
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
