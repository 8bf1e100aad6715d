site_name: distgan
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
exclude_docs: "*.py\n__pycache__/"
markdown_extensions: [tables, pymdownx.superfences]
validation: {anchors: warn, omitted_files: warn}
nav:
  - Overview: index.md
  - A first run: first-run.md
  - A model in a stated time: auto.md
  - Your own data: data.md
  - Data from Python: data-from-python.md
  - Labels: labels.md
  - Images: images.md
  - Packing: packing.md
  - Remote shards: remote.md
  - Training: training.md
  - Fine-tuning: fine-tuning.md
  - Modern recipes: recipes.md
  - Training in latents: latents.md
  - The transformer: transformer.md
  - Training from Python: python.md
  - Runs and resuming: runs.md
  - Averaging the generator: averaging.md
  - On a cluster: cluster.md
  - Sampling and export: sampling.md
  - Scoring and protocols: scoring.md
  - The report: report.md
  - Importing: importing.md
  - On a GPU: gpu.md
  - Checking a machine: doctor.md
  - The method: method.md
  - Settings: settings.md
  - Your own parts in YAML: extending.md
  - Layers for your own model: layers.md
  - Formats: formats.md
  - Speed: speed.md
  - Architecture: architecture.md
