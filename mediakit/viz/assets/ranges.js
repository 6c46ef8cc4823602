// Two handles over each histogram. A handle follows the pointer by itself, and tells the kernel when it is let go.

function render({ model, el }) {
  el.dataset.lmSuppressShortcuts = "true";
  const input = (card, side) => card.querySelector(`input[data-side="${side}"]`);
  const cover = (card, side, share) => (card.querySelector(`.mk-${side}`).style.width = `${100 * share}%`);
  let dragged = null;

  const send = (card, side) => {
    const text = input(card, side).value;
    model.send({ place: Number(card.dataset.place), side, value: text === "" ? null : Number(text) });
  };
  const restate = () => {
    for (const card of el.querySelectorAll(".mk-range")) {
      const state = model.get("state")[card.dataset.place];
      if (!state || card === dragged?.card) continue;
      card.querySelector(".mk-count").textContent = state.count;
      for (const side of ["low", "high"]) {
        cover(card, side, state[side].cover);
        if (input(card, side) !== document.activeElement) input(card, side).value = state[side].value ?? "";
      }
    }
  };
  const redraw = () => {
    el.innerHTML = model.get("value");
    restate();
  };

  const shareAt = (track, event) => {
    const box = track.getBoundingClientRect();
    return Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1);
  };
  const follow = (event) => {
    const { card, track, side } = dragged;
    const stops = card.dataset.stops.split(",").map(Number);
    const place = Math.round(shareAt(track, event) * (stops.length - 1));
    const covered = side === "low" ? place / (stops.length - 1) : 1 - place / (stops.length - 1);
    const inwards = side === "low" ? Math.ceil : Math.floor;
    cover(card, side, covered);
    input(card, side).value = !covered ? "" : card.dataset.whole === "1" ? inwards(stops[place]) : stops[place];
  };

  el.addEventListener("pointerdown", (event) => {
    const track = event.target.closest(".mk-track");
    if (!track || event.button) return;
    const card = track.closest(".mk-range");
    const { low, high } = model.get("state")[card.dataset.place];
    const middle = (low.cover + 1 - high.cover) / 2;
    dragged = { card, track, side: shareAt(track, event) < middle ? "low" : "high" };
    track.setPointerCapture(event.pointerId);
    event.preventDefault();
    follow(event);
  });
  el.addEventListener("pointermove", (event) => dragged && follow(event));
  el.addEventListener("lostpointercapture", () => {
    if (dragged) send(dragged.card, dragged.side);
    dragged = null;
  });
  el.addEventListener("change", (event) => send(event.target.closest(".mk-range"), event.target.dataset.side));

  // The notebook swallows Enter, so the browser would see no change until the box is left.
  el.addEventListener("keydown", (event) => event.key === "Enter" && event.target.blur());
  model.on("change:value", redraw);
  model.on("change:state", restate);
  redraw();
}

export default { render };
