// Describes elements, and updates the document to match. A string only ever becomes a text
// node or an attribute value. Nodes are changed in place, so selection, focus and open rows
// survive each sample. An element with a `key` keeps its node when it changes places.

const SVG = "http://www.w3.org/2000/svg";

/** h("td.number", {title: "…"}, child, [child, …]). Children that are null or false are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const hasAttributes = rest[0]?.constructor === Object && !("tag" in rest[0]);
  const attributes = hasAttributes ? { ...rest.shift() } : {};
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  return { tag, attributes, children: rest };
}

export function render(parent, children) {
  const focused = document.activeElement;
  update(parent, children);
  // A node loses the focus when it is moved.
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}

function update(parent, children) {
  const existing = [...parent.childNodes];
  const keyed = new Map(existing.map((node) => [node.described?.key, node]));
  const nodes = [children].flat(Infinity).map((child, position) => {
    const key = child?.attributes?.key;
    let old = key == null ? existing[position] : keyed.get(key);
    if (key != null) keyed.delete(key);
    else if (old?.described?.key != null) old = null;
    return child?.tag ? element(parent, old, child) : text(old, child);
  });
  const kept = new Set(nodes);
  for (const node of existing) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// A child that is left out holds its place as empty text, so that its siblings keep their nodes.
function text(old, value) {
  const data = value == null || value === false ? "" : String(value);
  if (old?.nodeType !== Node.TEXT_NODE) return document.createTextNode(data);
  if (old.data !== data) old.data = data;
  return old;
}

function element(parent, old, { tag, attributes, children }) {
  let node = old;
  if (old?.localName !== tag) {
    const isDrawing = tag === "svg" || parent.namespaceURI === SVG;
    node = isDrawing ? document.createElementNS(SVG, tag) : document.createElement(tag);
  }
  const before = node.described ?? {};
  for (const name of Object.keys({ ...before, ...attributes })) {
    if (before[name] !== attributes[name]) set(node, name, attributes[name]);
  }
  node.described = attributes;
  update(node, children);
  return node;
}

function set(node, name, value) {
  if (name === "key") return;
  if (name.startsWith("on")) node[name] = value ?? null;
  // The content security policy forbids the style attribute, but not the object model.
  else if (name.startsWith("--")) node.style.setProperty(name, value ?? "");
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value);
}
