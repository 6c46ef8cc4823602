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
          - guides/from_kohya.ipynb
          - guides/limits.ipynb
          - performance.ipynb
          - guides/architecture.ipynb
      - section: Show and explore
        contents:
          - viz/views.ipynb
          - viz/explorers.ipynb
          - viz/dataset_explorer.ipynb
          - viz/marks.ipynb
          - viz/video_explorer.ipynb
          - viz/loader_explorer.ipynb
          - viz/report_explorer.ipynb
          - viz/charts.ipynb
          - viz/dry_run.ipynb
      - section: Sources
        contents: sources/*.ipynb
      - section: Other trainers' layouts
        contents: layouts/*.ipynb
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
      - section: Inside the views
        contents:
          - viz/media.ipynb
          - viz/samples.ipynb
          - viz/thumbnails.ipynb
          - viz/batches.ipynb
          - viz/transcript.ipynb
          - viz/reports.ipynb
          - viz/detail.ipynb
          - viz/players.ipynb
          - viz/texts.ipynb
          - viz/tracing.ipynb
          - viz/parts.ipynb
          - viz/templates.ipynb
          - viz/canvas.ipynb
          - viz/plots.ipynb
          - viz/spreads.ipynb
          - viz/widgets.ipynb
          - viz/choosing.ipynb
          - viz/browsing.ipynb
          - viz/pager.ipynb
          - viz/ranges.ipynb
          - viz/tiles.ipynb
          - viz/buckets.ipynb
      - section: Core
        contents: core/*.ipynb
      - section: Sample data
        contents: testing/*.ipynb
