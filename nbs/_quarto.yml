project:
  type: website
  output-dir: _docs

format:
  html:
    theme: # neither loads web fonts
      light: [default, light.scss]
      dark: [default, dark.scss]
    respect-user-color-scheme: true
    css: styles.css
    include-after-body: search_order.html
    toc: true
    toc-depth: 4
    tbl-colwidths: false # or the columns of a long table are all as wide
    code-overflow: wrap
    html-math-method: plain
    grid:
      body-width: 940px
      sidebar-width: 230px
      margin-width: 190px
      gutter-width: 1rem

website:
  title: mediakit
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [sidebar.yml]
