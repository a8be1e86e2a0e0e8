// Shows the HTML that the kernel rendered, and reports what the user does with it.

/** Change `current` to match `wanted` in place, so that folds, focus and scrolling stay put. */
function morph(current, wanted) {
  const keyed = new Map();
  for (const child of current.children) {
    if (child.dataset.key) keyed.set(child.dataset.key, child);
  }
  const keys = new Set([...wanted.children].map((child) => child.dataset.key));
  for (const [key, child] of keyed) {
    if (!keys.has(key)) child.remove();
  }
  let cursor = current.firstChild;
  const dropAtCursor = () => {
    const stale = cursor;
    cursor = cursor.nextSibling;
    stale.remove();
  };
  for (const next of [...wanted.childNodes]) {
    const key = next.dataset?.key;
    const alike = cursor?.nodeName === next.nodeName && !cursor.dataset?.key;
    const match = key ? keyed.get(key) : alike && cursor;
    if (!match) {
      current.insertBefore(next, cursor);
      continue;
    }
    // Dropping what is in the way, not moving the match, keeps its focus and a click under way.
    while (cursor && cursor !== match && !cursor.dataset?.key) dropAtCursor();
    if (match === cursor) cursor = cursor.nextSibling;
    else current.insertBefore(match, cursor);
    update(match, next);
  }
  while (cursor) dropAtCursor();
}

function update(node, next) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== next.data) node.data = next.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (value === node.getAttribute(name) || (name === "open" && node.setByHand)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
    keepRowsInPlace(node, name, value);
  }
  morph(node, next);
}

/** A new page of rows starts at its top. An opened row stays in view, though the table narrows. */
function keepRowsInPlace(node, changed, value) {
  if (changed === "data-page") node.scrollTop = 0;
  if (changed === "aria-pressed" && value === "true" && node.matches(".rj-entry")) {
    requestAnimationFrame(() => node.scrollIntoView({ block: "nearest" }));
  }
}

const propertyOf = (input) => (input.type === "checkbox" ? "checked" : "value");

/** In a table of rows, the arrow keys open the one below or above. */
function stepThroughRows(event) {
  const side = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  if (!side) return;
  event.preventDefault();
  event.stopPropagation();
  const row = event.target[side];
  if (!row?.matches(".rj-entry")) return;
  row.focus();
  row.click();
}

const STEADY_MS = 600;

/**
 * Disable the buttons of each question that has just come or moved, and call `redraw` when it is
 * steady. Otherwise a click that was meant for one call could approve another.
 */
function holdMovedQuestions(content, arrivals, redraw) {
  let place = ""; // a question's own key, after the keys of those above it
  for (const question of content.querySelectorAll(".rj-question")) {
    place += question.dataset.key;
    if (!arrivals.has(place)) {
      arrivals.set(place, "new");
      setTimeout((key) => arrivals.set(key, "steady") && redraw(), STEADY_MS, place);
    }
    for (const button of question.querySelectorAll("button")) {
      button.disabled = arrivals.get(place) === "new";
    }
  }
}

function render({ model, el }) {
  const arrivals = new Map();
  const draw = () => {
    const template = document.createElement("template");
    template.innerHTML = model.get("html");
    holdMovedQuestions(template.content, arrivals, draw);
    morph(el, template.content);
  };
  // The explorer's inputs stand for the traits of the same names.
  const showFilters = () => {
    for (const input of el.querySelectorAll(".rj-filters input")) {
      input[propertyOf(input)] = model.get(input.name);
    }
    // A row that was folded by hand must not hide a match.
    for (const fold of el.querySelectorAll("details")) fold.setByHand = false;
  };
  const listeners = Object.entries({ html: draw, query: showFilters, failures_only: showFilters });
  for (const [trait, listener] of listeners) model.on(`change:${trait}`, listener);
  draw();
  showFilters();

  el.addEventListener("click", ({ target, detail }) => {
    const button = target.closest("button[data-action]");
    const fold = target.closest("summary")?.parentElement;
    if (button) {
      if (detail > 1 && button.closest(".rj-question")) return; // the end of a double click
      model.send({ action: button.dataset.action, id: button.dataset.id });
    } else if (fold) {
      fold.setByHand = true;
      model.send({ action: fold.open ? "close" : "open", id: fold.dataset.key });
    }
  });

  let timer;
  el.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      const inputs = [...el.querySelectorAll(".rj-filters input")];
      const typed = inputs.map((input) => [input.name, input[propertyOf(input)]]);
      for (const [name, value] of typed) model.set(name, value);
      model.save_changes();
    }, 150);
  });

  // Enter presses a button or a row. JupyterLab would take it to mean "edit the cell".
  el.addEventListener("keydown", (event) => {
    const modified = event.shiftKey || event.ctrlKey || event.metaKey || event.altKey;
    if (event.key === "Enter" && !modified) event.stopPropagation();
    if (!modified && event.target.matches(".rj-entry")) stepThroughRows(event);
  });

  return () => {
    for (const [trait, listener] of listeners) model.off(`change:${trait}`, listener);
  };
}

export default { render };
