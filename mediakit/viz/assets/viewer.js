// One sample, large, over the notebook: wherever its tile was, it is in view.

function render({ model, el }) {
  const dialog = el.appendChild(document.createElement("dialog"));
  dialog.className = "mk-viewer";
  dialog.tabIndex = -1;
  dialog.dataset.lmSuppressShortcuts = "true";
  const row = () => dialog.querySelector(".mk-bar")?.dataset.row;
  const send = (action, more) => model.send({ do: action, rows: [Number(row())], ...more });

  const saveCaption = () => {
    const box = dialog.querySelector("textarea");
    if (!box || box.value === box.defaultValue) return;
    send("correct", { caption: box.value });
    box.defaultValue = box.value;
  };
  const act = (action) => {
    saveCaption();
    if (action === "close") dialog.close();
    else send(action, { seconds: dialog.querySelector("video")?.currentTime });
  };
  const restate = () => {
    const state = model.get("state");
    if (!row()) return;
    dialog.querySelector('[data-do="toggle"]').textContent = state.marked ? "Unmark" : "Mark";
    dialog.querySelector(".mk-why").textContent = state.why ?? "";
    dialog.style.setProperty("--first", state.first ?? 0); // the kept part of an episode, in shares
    dialog.style.setProperty("--end", state.end ?? 1);
  };

  model.on("change:state", restate);
  const begin = ({ html, opens }) => {
    // Of several views of one explorer, only the one that was clicked opens. A late answer reopens none.
    if (!dialog.open && !(opens && el.closest(".mk-explorer")?.contains(document.activeElement))) return;
    saveCaption();
    dialog.innerHTML = html;
    restate();
    if (!dialog.open) dialog.showModal();
    dialog.focus();
  };
  const fill = ({ body }) => {
    if (!dialog.open) return;
    dialog.querySelector(".mk-body").innerHTML = body;
    (dialog.querySelector("video") ?? dialog.querySelector("audio"))?.play().catch(() => {}); // a browser may wait for a press of Play
  };
  model.on("msg:custom", (message) => ("html" in message ? begin : fill)(message));
  dialog.addEventListener("close", () => {
    saveCaption();
    const tiles = [...el.closest(".mk-explorer").querySelectorAll(`.mk-tile[data-row="${row()}"]`)];
    if (!tiles.includes(document.activeElement)) tiles.at(-1)?.focus();
    send("close");
    dialog.innerHTML = ""; // and the sound stops
  });
  dialog.addEventListener("focusout", saveCaption);
  dialog.addEventListener("mousedown", (event) => {
    event.stopPropagation(); // the notebook would take the focus
    const box = dialog.getBoundingClientRect();
    if (event.clientX < box.left || event.clientX > box.right || event.clientY < box.top || event.clientY > box.bottom) {
      act("close");
    }
  });
  dialog.addEventListener("click", (event) => event.target.dataset.do && act(event.target.dataset.do));
  dialog.addEventListener("keydown", (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    const typing = event.target.matches("textarea");
    const actions = typing
      ? { Enter: !event.shiftKey && (() => dialog.focus()) }
      : {
          ArrowLeft: () => act("before"),
          ArrowRight: () => act("after"),
          x: () => act("toggle"),
          c: () => dialog.querySelector("textarea")?.select(),
        };
    const action = event.key === "Escape" ? () => act("close") : actions[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  });
}

export default { render };
