// Why a verdict says what it does: its evidence, the ranks that it cannot see, and the stacks.

import { h } from "./dom.js";
import { rankNames, sentence } from "./format.js";
import { prose, status } from "./marks.js";
import { stateOf } from "./states.js";
import { fold } from "./view.js";

const STACKS_OPEN = 2;

export function evidence({ verdict, missing }) {
  const line = (text) => h("li", { class: text.endsWith(":") && "lead" }, prose(sentence(text)));
  const gap = ({ ranks, address, reason, remedy }) =>
    line(`${rankNames(ranks)}${address ? ` at ${address}` : ""}: ${reason}. ${sentence(remedy)}`);
  const list = (heading, items) => items.length > 0 && h("div", h("h3", heading), h("ul", items));
  const blocks = [
    list("Evidence", verdict.evidence.map(line)),
    list("Out of sight", missing.map(gap)),
  ];
  return blocks.some(Boolean) && blocks;
}

export function stacks(job) {
  const groups = stackGroups(job.verdict);
  const draw = (group, position) => stackGroup(job, group, position < STACKS_OPEN);
  return (
    groups.length > 0 &&
    h("div.stacks", h("h3", "Python stacks, innermost first"), groups.map(draw))
  );
}

/** A verdict that is no hang or failure has only its first culprit's stack. */
function stackGroups({ stacks, stack, ranks }) {
  if (stacks?.length > 0) return stacks;
  const first = ranks.slice(0, 1);
  return stack.length > 0 ? [{ ranks: first, count: first.length, stack }] : [];
}

function stackGroup(job, { ranks, count, stack }, opensByDefault) {
  const name = count > 0 ? rankNames(ranks, count).replace(/^r/, "R") : "A rank";
  const frames = stack.map(({ file, line, function: name }) => `${file}:${line} in ${name}`);
  const whole = fold(`stack ${job.job_id} ${ranks[0]}`, opensByDefault);
  const isBlamed = ranks.some((rank) => job.verdict.ranks.includes(rank));
  return h(
    "div.stack-group",
    { key: ranks[0] },
    h(
      "div.about",
      isBlamed ? status(stateOf(job).level, name) : h("b", name),
      frames.length > 1 && whole.button(`${frames.length} frames`),
    ),
    h("pre.stack", frames.slice(0, whole.open ? Infinity : 1).join("\n")),
  );
}
