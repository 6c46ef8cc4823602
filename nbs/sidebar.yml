website:
  sidebar:
    contents:
      - index.ipynb
      - section: Tutorials
        contents:
          - recipes/chats.ipynb
          - recipes/shards.ipynb
          - recipes/web.ipynb
          - recipes/latents.ipynb
          - recipes/diffusion.ipynb
      - section: Guides
        contents:
          - guides/long_runs.ipynb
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
      - section: Samplers
        contents: clips/*.ipynb
      - section: Decoding
        contents: decode/*.ipynb
      - section: Tokens
        contents: tokens/*.ipynb
      - section: Datasets and loaders
        contents: pipeline/*.ipynb
      - section: Batching
        contents: batching/*.ipynb
      - section: Shards and caches
        contents: store/*.ipynb
      - section: Controls
        contents: controls/*.ipynb
      - section: Files and downloads
        contents: fetch/*.ipynb
      - section: Commands
        contents: cli/*.ipynb
      - section: Core
        contents: core/*.ipynb
      - section: Sample data
        contents: testing/*.ipynb
