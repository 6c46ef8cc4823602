// One sample, large, over the notebook: wherever its tile was, it is in view.

function render({ model, el }) {
  const dialog = el.appendChild(document.createElement("dialog"));
  dialog.className = "mk-viewer";
  dialog.tabIndex = -1;
  dialog.dataset.lmSuppressShortcuts = "true";
  const row = () => dialog.querySelector(".mk-bar")?.dataset.row;
  const boxes = () => [...dialog.querySelectorAll("textarea")];
  const send = (action, more) => model.send({ do: action, rows: [Number(row())], ...more });
  let held = null; // while the kernel has not said which sample is next: what was pressed for that one
  let openedAt = -Infinity;

  const saveCaption = () => {
    if (boxes().every((box) => box.value === box.defaultValue)) return;
    send("correct", { captions: boxes().map((box) => box.value) });
    for (const box of boxes()) box.defaultValue = box.value;
  };
  const cancelCaption = () => {
    for (const box of boxes()) box.value = box.defaultValue;
    dialog.focus();
  };
  const act = (action) => {
    saveCaption();
    if (action === "close") return dialog.close();
    send(action, { seconds: dialog.querySelector("video")?.currentTime });
    if (action === "similar") dialog.close();
    if (action === "before" || action === "after") {
      held = [];
      dialog.focus();
    }
  };
  const actionOf = ({ key, shiftKey }) =>
    boxes().includes(document.activeElement)
      ? { Enter: !shiftKey && (() => dialog.focus()), Escape: cancelCaption }[key]
      : {
          ArrowLeft: () => act("before"),
          ArrowRight: () => act("after"),
          x: () => act("toggle"),
          c: () => boxes()[0]?.select(),
          Escape: () => act("close"),
        }[key];
  const pressLate = (event) => {
    const action = actionOf(event);
    const box = boxes().find((each) => each === document.activeElement);
    if (action) action();
    else if (box && event.key === "Backspace") document.execCommand("delete");
    else if (box && [...event.key].length === 1) box.setRangeText(event.key, box.selectionStart, box.selectionEnd, "end");
  };
  const inTurn = (work) => (held ? held.push(work) : work());
  const release = () => {
    const waiting = held ?? [];
    held = null;
    for (const work of waiting) if (dialog.open) inTurn(work);
  };

  const restate = () => {
    const state = model.get("state");
    if (!row()) return;
    dialog.querySelector('[data-do="toggle"]').textContent = state.marked ? "Unmark" : "Mark";
    dialog.querySelector('[data-do="restore"]').hidden = !state.corrected;
    dialog.querySelector(".mk-why").textContent = state.why ?? "";
    dialog.style.setProperty("--first", state.first ?? 0); // the kept part of an episode, in shares
    dialog.style.setProperty("--end", state.end ?? 1);
  };
  const begin = ({ html, opens }) => {
    // Of several views of one explorer, only the one that was clicked opens. A late answer reopens none.
    if (!dialog.open && !(opens && el.closest(".mk-explorer")?.contains(document.activeElement))) return;
    saveCaption();
    dialog.innerHTML = html;
    restate();
    if (!dialog.open) {
      dialog.showModal();
      openedAt = performance.now();
    }
    dialog.focus();
    release();
  };
  const fill = ({ body }) => {
    if (!dialog.open) return;
    dialog.querySelector(".mk-body").innerHTML = body;
    (dialog.querySelector("video") ?? dialog.querySelector("audio"))?.play().catch(() => {}); // a browser may wait for a press of Play
  };
  model.on("change:state", restate);
  model.on("msg:custom", (message) => ("html" in message ? begin : "body" in message ? fill : release)(message));

  // The second click of a double click on a tile lands on the viewer, or beside it.
  const isSecondClick = (event) => event.detail > 1 && performance.now() - openedAt < 1000;
  dialog.addEventListener("close", () => {
    saveCaption();
    const tiles = [...el.closest(".mk-explorer").querySelectorAll(`.mk-tile[data-row="${row()}"]`)];
    if (!tiles.includes(document.activeElement)) tiles.at(-1)?.focus();
    send("close");
    held = null;
    dialog.innerHTML = ""; // and the sound stops
  });
  dialog.addEventListener("focusout", saveCaption);
  dialog.addEventListener("mousedown", (event) => {
    event.stopPropagation(); // the notebook would take the focus
    const box = dialog.getBoundingClientRect();
    const { clientX: x, clientY: y } = event;
    if (isSecondClick(event)) event.preventDefault();
    else if (x < box.left || x > box.right || y < box.top || y > box.bottom) act("close");
    else if (held && event.target.matches("textarea")) event.preventDefault(); // it is the previous sample's
  });
  dialog.addEventListener("click", (event) => {
    const action = event.target.dataset.do;
    if (action === "close") act(action);
    else if (action && !isSecondClick(event)) inTurn(() => act(action));
  });
  dialog.addEventListener("keydown", (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    // With nothing to wait for, Escape closes at once.
    const waits = held && (held.length > 0 || event.key !== "Escape");
    const action = waits ? () => held.push(() => pressLate(event)) : actionOf(event);
    if (!action) return;
    event.preventDefault();
    action();
  });
}

export default { render };
