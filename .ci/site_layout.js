// What site_browser.py asks of a page. Each function gives a list of faults.
(() => {
  const main = document.querySelector("main");

  function* texts(root) {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const node = walker.currentNode;
      if (node.data.trim() && node.parentElement.checkVisibility({ visibilityProperty: true })) yield node;
    }
  }

  function boxes(node, start = 0, end = node.length) {
    const range = new Range();
    range.setStart(node, start);
    range.setEnd(node, end);
    return [...range.getClientRects()].filter((box) => box.width > 0.5);
  }

  function* ancestors(node) {
    for (let element = node.parentElement; element; element = element.parentElement) yield element;
  }

  const short = (text) => JSON.stringify(text.trim().slice(0, 50));

  function brokenWords() {
    const faults = [];
    for (const node of texts(document.body)) {
      if (boxes(node).length < 2) continue;
      // A longer run of letters is a digest or the like, which has to break somewhere.
      for (const { 0: word, index } of node.data.matchAll(/\b\w{2,32}\b/g)) {
        const parts = boxes(node, index, index + word.length);
        if (parts.some((part) => part.top >= parts[0].bottom - 2)) faults.push(`${short(word)} breaks mid-word`);
      }
    }
    return faults;
  }

  // Text or a picture that leaves its block lies on a neighbour, unless something clips or scrolls it first.
  function overlaps() {
    const faults = [];
    const pictures = [...main.querySelectorAll("img, video, audio")].filter((each) => each.checkVisibility());
    for (const node of [...texts(main), ...pictures]) {
      const visible = node.data ? boxes(node, 0, node.data.trimEnd().length) : [node.getBoundingClientRect()];
      // Spaces may hang over the end of a line.
      const right = Math.max(...visible.map((box) => box.right)) - (node.data ? 10 : 1);
      for (const element of ancestors(node)) {
        const style = getComputedStyle(element);
        if (style.overflowX !== "visible") break;
        if (!style.display.match(/^(inline|contents)$/) && right > element.getBoundingClientRect().right) {
          faults.push(`${short(node.data ?? node.tagName)} sticks out of its ${element.localName}`);
          break;
        }
        if (element === main) break;
      }
    }
    return faults;
  }

  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });

  function luminance(layers) {
    for (const colour of ["white", ...layers]) {
      pixel.fillStyle = colour;
      pixel.fillRect(0, 0, 1, 1);
    }
    const [red, green, blue] = [...pixel.getImageData(0, 0, 1, 1).data].map((level) => (level / 255) ** 2.2);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  }

  function faintText() {
    const faults = [], seen = new Set();
    for (const node of texts(document.body)) {
      const ground = [...ancestors(node)].map((element) => getComputedStyle(element).backgroundColor).reverse();
      const layers = [...ground, getComputedStyle(node.parentElement).color];
      if (seen.has(`${layers}`)) continue;
      seen.add(`${layers}`);
      const levels = [luminance(ground) + 0.05, luminance(layers) + 0.05];
      if (Math.max(...levels) < 3 * Math.min(...levels)) faults.push(`${short(node.data)} is too faint`);
    }
    return faults;
  }

  function sideways() {
    const { scrollWidth, clientWidth } = document.documentElement;
    return scrollWidth > clientWidth ? [`the page is ${scrollWidth} px wide`] : [];
  }

  window.faults = { brokenWords, overlaps, faintText, sideways };
})();
