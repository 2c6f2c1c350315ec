// One row for each GPU. Columns share their scales, so the odd one out stands out.

import { chart, timeAxis } from "./chart.js";
import { h } from "./dom.js";
import { ABSENT, age, gib, gpuName, owner, sharedName, size, whole } from "./format.js";
import { gpuDetails } from "./gpu-details.js";
import { status } from "./marks.js";

const HEALTH = {
  ok: ["ok", "OK"],
  degraded: ["warning", "Degraded"],
  failed: ["critical", "Failed"],
};

const READINGS = [
  {
    name: "Memory",
    key: "nvml_used_bytes",
    describe: size,
    range: (gpu) => [0, gpu.nvml_total_bytes],
    value: (gpu) => [
      h("b", gib(gpu.nvml_used_bytes)),
      h("span.muted", ` / ${gib(gpu.nvml_total_bytes)} GiB`),
    ],
    note: (gpu) =>
      `CUDA free ${gpu.cuda_status === "FeatureDisabled" ? "off" : size(gpu.cuda_free_bytes)}`,
  },
  {
    name: "Utilisation",
    key: "gpu_utilization_pct",
    describe: (value) => `${whole(value)}%`,
    range: () => [0, 100],
    note: (gpu) => gpu.mig_enabled && "MIG",
  },
  {
    name: "Power",
    key: "power_watts",
    describe: (value) => `${whole(value)} W`,
    range: (gpu) => [0, gpu.power_limit_watts],
    note: (gpu) => gpu.power_limit_watts != null && `of ${whole(gpu.power_limit_watts)}`,
  },
  {
    name: "Temperature",
    key: "temperature_celsius",
    describe: (value) => `${whole(value)} °C`,
    range: () => [20, 100],
  },
];

export function gpuSection(feed, tenants) {
  const axis = timeAxis(feed);
  const headings = [
    `GPUs, over the last ${age(axis.span)}`,
    "Memory used",
    ...READINGS.slice(1).map(({ name }) => name),
    "Health",
  ];
  return h(
    "section.card.gpus",
    h(
      "div.columns",
      headings.map((heading) => h("span", heading)),
    ),
    feed.snapshot.devices.map((gpu) =>
      gpuRow(
        gpu,
        feed,
        axis,
        tenants.filter(({ uuid }) => uuid === gpu.uuid),
      ),
    ),
  );
}

function gpuRow(gpu, feed, axis, tenants) {
  const blame = tenants.find((tenant) => tenant.blame)?.blame;
  const readings =
    gpu.nvml_status === "Available"
      ? READINGS.map((reading) => readingCell(gpu, reading, feed.points, axis))
      : h("p.outage", `No readings: ${gpu.nvml_reason}.`);
  return h(
    "details.gpu",
    { class: blame && `culprit ${blame}` },
    h("summary", identity(gpu, tenants, !sharedName(feed.snapshot.devices)), readings, health(gpu)),
    gpuDetails(gpu, feed.now),
  );
}

function identity(gpu, tenants, needsName) {
  const owners = [...new Set(gpu.owners.map(owner))].join("; ");
  const processes = gpu.processes?.length;
  const use =
    tenants.map(({ rank, blame }) => `rank ${rank}${blame ? ", the culprit" : ""}`).join("; ") ||
    (processes != null && `${processes} ${processes === 1 ? "process" : "processes"}`);
  // Another GPU may have taken the index of one that is down.
  const address = gpu.nvml_fault && gpu.pci_bus_id;
  const subtitle = [address, needsName && gpuName(gpu), use].filter(Boolean).join(" · ");
  return h(
    "div.identity",
    h("span.index", { "aria-label": `GPU ${gpu.index}` }, gpu.index),
    h("span.clip", { title: owners }, owners || (processes === 0 ? "No owner" : "Owner unknown")),
    h("span.muted.clip", { title: subtitle }, subtitle),
  );
}

function readingCell(gpu, { name, key, describe, range, value, note }, points, axis) {
  const samples = points.map(({ time, devices }) => [time, devices.get(gpu.uuid)?.[key]]);
  const [low, limit] = range(gpu);
  const high = limit ?? Math.max(1, ...samples.map(([, reading]) => reading ?? 0));
  const current = value?.(gpu) ?? h("b", gpu[key] == null ? ABSENT : describe(gpu[key]));
  return h(
    "div.reading",
    { class: name.toLowerCase() },
    h("span.label", name),
    h("span.value", h("span", current), h("small.muted", note?.(gpu) || null)),
    chart({ samples, axis, range: [low, high], label: name, describe }),
  );
}

function health(gpu) {
  // A fault with no judgement of health, such as a stalled sampler, need not be the GPU's.
  const unjudged = gpu.nvml_fault ? ["critical", "No data"] : ["unknown", "Unknown"];
  const [level, label] = HEALTH[gpu.health?.state] ?? unjudged;
  const [first, ...others] = gpu.health?.reasons ?? [];
  const why =
    first && first.code.replaceAll("_", " ") + (others.length ? ` +${others.length}` : "");
  return h(
    "div.health",
    status(level, label),
    why && h("small.muted", { title: first.detail }, why),
  );
}
