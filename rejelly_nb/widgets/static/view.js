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
  for (const next of [...wanted.childNodes]) {
    const key = next.dataset?.key;
    const alike = cursor?.nodeName === next.nodeName && !cursor.dataset?.key;
    const match = key ? keyed.get(key) : alike && cursor;
    if (!match) {
      current.insertBefore(next, cursor);
      continue;
    }
    // Dropping what is in the way, not moving the match, keeps its focus and a click under way.
    while (cursor && cursor !== match && !cursor.dataset?.key) {
      const stale = cursor;
      cursor = cursor.nextSibling;
      stale.remove();
    }
    if (match === cursor) cursor = cursor.nextSibling;
    else current.insertBefore(match, cursor);
    update(match, next);
  }
  while (cursor) {
    const stale = cursor;
    cursor = cursor.nextSibling;
    stale.remove();
  }
}

const touched = new WeakSet(); // folds that the user has set

function update(node, next) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== next.data) node.data = next.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (value === node.getAttribute(name) || (name === "open" && touched.has(node))) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  morph(node, next);
}

function render({ model, el }) {
  const draw = () => {
    const template = document.createElement("template");
    template.innerHTML = model.get("html");
    morph(el, template.content);
  };
  model.on("change:html", draw);
  draw();

  el.addEventListener("click", ({ target }) => {
    const button = target.closest("button[data-action]");
    const fold = target.closest("summary")?.parentElement;
    if (button) {
      model.send({ action: button.dataset.action, id: button.dataset.id });
    } else if (fold) {
      touched.add(fold);
      if (!fold.open) model.send({ action: "open", id: fold.dataset.key });
    }
  });

  let timer;
  el.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      const query = el.querySelector("input[type=search]").value;
      const failures_only = el.querySelector("input[type=checkbox]").checked;
      model.send({ action: "filter", query, failures_only });
    }, 150);
  });

  // Otherwise JupyterLab takes Enter and the letters as notebook commands.
  el.dataset.lmSuppressShortcuts = "true";
  return () => model.off("change:html", draw);
}

export default { render };
