// Makes an element like a fresh copy of itself, changing only what differs. So what the reader has
// typed, ticked, selected, focused or scrolled to stays as it is.

// Nodes with one key stand for the same thing in both copies.
const keyOf = (node) => [node.nodeName, node.id, node.dataset?.key, node.classList?.[0]].join(" ");

export function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

function patchChildren(old, fresh) {
  // What pictures.js has laid over a plot is in no fresh copy.
  const left = [...old.childNodes].filter((node) => !node.matches?.("[data-overlay]"));
  for (const node of [...fresh.childNodes]) {
    // Text is matched only in its place, or it would pass over elements that are still wanted.
    const candidates = node.nodeType === Node.ELEMENT_NODE ? left : left.slice(0, 1);
    const key = keyOf(node);
    const at = candidates.findIndex((each) => keyOf(each) === key);
    if (at < 0) {
      old.insertBefore(node, left[0] ?? null);
    } else {
      for (const gone of left.splice(0, at)) gone.remove();
      patch(left.shift(), node);
    }
  }
  for (const gone of left) gone.remove();
}
