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
    toc: true
    code-overflow: wrap
    html-math-method: plain
    grid:
      body-width: 940px

website:
  title: mediakit
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [sidebar.yml]
