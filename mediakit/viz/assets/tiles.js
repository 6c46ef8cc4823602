// Tiles that can be opened and marked. The kernel sends the HTML and each tile's state, and gets a tile's row back.

// The tile in the next line up or down that is nearest to this one.
function inNextLine(tiles, tile, way) {
  const here = tile.getBoundingClientRect();
  const distance = (other) => {
    const box = other.getBoundingClientRect();
    const down = (box.top - here.top) * way;
    return down > 40 ? down * 1000 + Math.abs(box.left - here.left) : Infinity;
  };
  return tiles.filter((other) => distance(other) < Infinity).sort((a, b) => distance(a) - distance(b))[0];
}

function render({ model, el }) {
  el.dataset.lmSuppressShortcuts = "true"; // or JupyterLab would take "x" for "cut this cell"
  const tiles = () => [...el.querySelectorAll(".mk-tile")];
  const send = (action, chosen) => model.send({ do: action, rows: chosen.map((tile) => Number(tile.dataset.row)) });
  let anchor = null; // where a run of marks starts
  let turnedAt = -Infinity; // until the new page is drawn, a key would act on a tile that is about to go
  const turn = (way) => {
    turnedAt = performance.now();
    send(way, []);
  };

  const restate = () => {
    for (const tile of tiles()) {
      const state = model.get("state")[tile.dataset.row];
      if (!state) continue;
      tile.dataset.out = state.out;
      tile.dataset.marked = state.marked;
      tile.querySelector(".mk-mark").ariaChecked = state.marked;
      tile.querySelector(".mk-foot").innerHTML = state.foot;
    }
  };
  const redraw = () => {
    const focused = el.contains(document.activeElement) && document.activeElement.dataset.row;
    el.innerHTML = model.get("value");
    turnedAt = -Infinity;
    restate();
    if (focused) (el.querySelector(`[data-row="${focused}"]`) ?? tiles()[0])?.focus();
  };

  // One sound plays at a time, and none under the viewer.
  const hush = (but) => el.querySelectorAll("audio").forEach((sound) => sound !== but && sound.pause());
  const play = (sound) => sound && (sound.paused ? sound.play() : sound.pause());
  const open = (tile) => {
    hush();
    send("open", [tile]);
  };
  el.addEventListener("play", (event) => hush(event.target), true);
  el.addEventListener("mousedown", (event) => {
    const tile = event.target.closest(".mk-tile");
    if (!tile || event.target.matches("audio")) return;
    event.preventDefault(); // with Shift, the notebook would select cells
    tile.focus({ preventScroll: true });
  });
  el.addEventListener("click", (event) => {
    const all = tiles();
    const tile = event.target.closest(".mk-tile");
    if (!tile || event.target.matches("audio")) return;
    if (event.shiftKey) {
      const ends = [all.indexOf(all.includes(anchor) ? anchor : tile), all.indexOf(tile)];
      send("mark", all.slice(Math.min(...ends), Math.max(...ends) + 1));
    } else if (event.target.closest(".mk-mark")) {
      send("toggle", [tile]);
    } else if (event.detail < 2) {
      open(tile);
    }
    anchor = tile;
  });
  el.addEventListener("keydown", (event) => {
    const all = tiles();
    const tile = event.target.closest(".mk-tile");
    if (!tile || event.ctrlKey || event.metaKey || event.altKey) return;
    const action = {
      ArrowLeft: () => all[all.indexOf(tile) - 1]?.focus(),
      ArrowRight: () => all[all.indexOf(tile) + 1]?.focus(),
      ArrowUp: () => inNextLine(all, tile, -1)?.focus(),
      ArrowDown: () => inNextLine(all, tile, 1)?.focus(),
      x: () => send("toggle", [tile]),
      " ": () => send("toggle", [tile]),
      Enter: () => open(tile),
      l: () => play(tile.querySelector("audio")),
      s: () => send("similar", [tile]),
      n: () => turn("next"),
      p: () => turn("back"),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    if ("np".includes(event.key) || performance.now() - turnedAt > 2000) action();
  });

  // After a click anywhere in the explorer, keys are the explorer's and never the notebook's.
  const claimKeys = (event) => {
    const explorer = el.closest(".mk-explorer");
    if (!el.classList.contains("mk-grid") || !explorer?.contains(event.target)) return;
    // A shortcut's selector matches whatever has the focus, so that element itself must opt out.
    for (const each of [explorer, event.target]) each.dataset.lmSuppressShortcuts = "true";
    explorer.tabIndex = -1;
    if (event.type === "click" && event.target.closest(".mk-turn")) {
      turnedAt = performance.now();
      tiles()[0]?.focus({ preventScroll: true });
    }
  };
  const claiming = new AbortController();
  for (const type of ["pointerdown", "focusin", "click"]) {
    document.addEventListener(type, claimKeys, { capture: true, signal: claiming.signal });
  }

  // A long search runs in turns, so that the kernel can take clicks between them.
  const goOn = () => model.send({ do: "go on", turn: model.get("turn") });
  model.on("change:turn", goOn);
  model.on("change:value", redraw);
  model.on("change:state", restate);
  redraw();
  goOn();
  return () => claiming.abort();
}

export default { render };
