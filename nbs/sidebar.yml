website:
  sidebar:
    contents:
      - index.ipynb
      - section: Tutorials
        contents:
          - recipes/curation.ipynb
          - recipes/chats.ipynb
          - recipes/classification.ipynb
          - recipes/masked.ipynb
          - recipes/timed_captions.ipynb
          - recipes/shards.ipynb
          - recipes/web.ipynb
          - recipes/latents.ipynb
          - recipes/diffusion.ipynb
      - section: Guides
        contents:
          - guides/models.ipynb
          - guides/long_runs.ipynb
          - guides/extending.ipynb
          - guides/from_decord.ipynb
          - guides/from_webdataset.ipynb
          - guides/from_trl.ipynb
          - guides/from_ai_toolkit.ipynb
          - guides/limits.ipynb
          - performance.ipynb
          - guides/architecture.ipynb
      - section: Show and explore
        contents: viz/*.ipynb
      - section: Sources
        contents: sources/*.ipynb
      - section: Steps
        contents: steps/*.ipynb
      - section: Measuring
        contents: measures/*.ipynb
      - section: Cuts, bars and copies
        contents: signals/*.ipynb
      - section: Samplers
        contents: clips/*.ipynb
      - section: Decoding
        contents: decode/*.ipynb
      - section: Tokens
        contents: tokens/*.ipynb
      - section: Training
        contents: training/*.ipynb
      - section: Encoders
        contents: encoders/*.ipynb
      - section: Datasets
        contents: data/*.ipynb
      - section: The loader
        contents: engine/*.ipynb
      - section: Reports and states
        contents: books/*.ipynb
      - section: Batching
        contents: batching/*.ipynb
      - section: Stages
        contents: stages/*.ipynb
      - section: Running steps
        contents: chain/*.ipynb
      - section: Workers
        contents: workers/*.ipynb
      - section: Writing shards
        contents: writers/*.ipynb
      - section: Caching
        contents: caching/*.ipynb
      - section: Controls
        contents: controls/*.ipynb
      - section: Files and downloads
        contents: io/*.ipynb
      - section: File formats
        contents: formats/*.ipynb
      - section: Commands
        contents: cli/*.ipynb
      - section: Core
        contents: core/*.ipynb
      - section: Sample data
        contents: testing/*.ipynb
