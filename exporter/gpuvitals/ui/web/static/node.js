// The node's health, with its reasons, and its RDMA ports.

import { h } from "./dom.js";
import { ABSENT, count, counted, dotted, ranges, sentence, whole } from "./format.js";
import { prose, status, table } from "./marks.js";
import { HEALTH, healthLevel } from "./states.js";
import { fold } from "./view.js";

const REASONS_SHOWN = 2;
const FABRICS = { infiniband: "InfiniBand", roce: "RoCE", efa: "EFA" };

/** As {level, label, reasons}. Where the node was not judged, its GPUs' faults still count. */
export function nodeHealth({ node, devices }) {
  const ofGpu = (gpu) =>
    (gpu.health?.reasons ?? []).map((r) => ({ ...r, detail: `GPU ${gpu.index}: ${r.detail}` }));
  const reasons = node.health.state ? node.health.reasons : devices.flatMap(ofGpu);
  const worst = ["failed", "degraded"].find((state) => reasons.some((r) => r.state === state));
  const state = node.health.state ?? worst;
  const label = HEALTH[state] ? `Node ${state === "ok" ? "OK" : state}` : "Node health unknown";
  return { level: healthLevel(state), label, reasons };
}

export function nodeAlarm({ level, label, reasons }) {
  const all = fold("node");
  const line = ({ detail }) => h("li", prose(sentence(detail)));
  return (
    reasons.length > 0 &&
    h(
      "section.notice.node",
      { class: level },
      status(level, label),
      h("ul", reasons.slice(0, all.open ? Infinity : REASONS_SHOWN).map(line)),
      reasons.length > REASONS_SHOWN && all.button(`All ${reasons.length} reasons`),
    )
  );
}

export function portSection({ rdma_ports: ports, health }) {
  if (ports.length === 0) return null;
  const faults = ports.map((port) => health.reasons.find((r) => r.component === portName(port)));
  const faulty = faults.filter(Boolean).length;
  const details = fold("ports");
  const headings = ["Port", "State", "GPUs", "Errors", "Drops", "Gb/s"];
  const rows = ports.map((port, position) => portRow(port, faults[position]));
  return h(
    "section.card.listing.ports",
    h(
      "header.about",
      h("h2", "Network"),
      h(
        "span.muted",
        dotted(
          [...new Set(ports.map(({ fabric }) => FABRICS[fabric] ?? fabric))].join(", "),
          `${ports.filter(({ up }) => up).length} of ${count(ports.length, "port")} up`,
          faulty > 0 && `${faulty} with a fault`,
        ),
      ),
      details.button("Ports"),
    ),
    details.open && table(headings, rows, 2),
  );
}

const portName = ({ device, port }) => `${device} port ${port}`;

function portRow(port, fault) {
  const state = port.state || ABSENT;
  const speed = port.rate_bytes_per_second;
  return [
    portName(port),
    fault ? status(healthLevel(fault.state), state) : state,
    ranges(port.gpus.map(({ gpu }) => gpu)) || ABSENT,
    counted(port.errors) || (Object.keys(port.errors).length > 0 ? "none" : ABSENT),
    whole(port.drops),
    whole(speed == null ? null : (speed * 8) / 1e9),
  ];
}
