project:
  type: website
  output-dir: _docs

format:
  html:
    theme: default # it loads no web fonts
    css: styles.css
    toc: true
    code-overflow: wrap
    html-math-method: plain
    grid:
      body-width: 940px

website:
  title: mediakit
  navbar:
    background: light
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [sidebar.yml]
