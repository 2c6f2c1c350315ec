// What the reader has opened and closed. It is kept by name, so it stays with a job or a GPU
// wherever that moves on the page.

import { h } from "./dom.js";

const choices = new Map();

export const changes = new EventTarget();
export const redraw = () => changes.dispatchEvent(new Event("change"));

/** Something that opens and closes. Until the reader chooses, it is as `byDefault` says. */
export function fold(name, byDefault = false) {
  const open = choices.get(name) ?? byDefault;
  const toggle = () => {
    choices.set(name, !(choices.get(name) ?? byDefault));
    redraw();
  };
  /** Someone who is using what is open should not see it close when the default changes. */
  const keep = () => {
    if (open && !choices.has(name)) choices.set(name, true);
  };
  const button = (toOpen, toClose = toOpen) =>
    h("button.fold", { onclick: toggle, "aria-expanded": String(open) }, open ? toClose : toOpen);
  return { open, toggle, keep, button };
}
