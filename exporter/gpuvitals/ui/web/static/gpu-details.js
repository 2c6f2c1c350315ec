// What a GPU's row opens to: its problems, processes, MIG instances and lesser readings.

import { h } from "./dom.js";
import { ABSENT, age, count, owner, sentence, size, whole } from "./format.js";
import { status } from "./marks.js";

export function gpuDetails(gpu, now) {
  return h(
    "div.more",
    h("div", problems(gpu, now), processes(gpu), instances(gpu)),
    facts(gpu, now),
  );
}

function problems(gpu, now) {
  const reasons = (gpu.health?.reasons ?? []).map(({ state, detail }) =>
    h("p", status(state === "failed" ? "critical" : "warning", detail)),
  );
  const xids = (gpu.xids ?? []).map((xid) => {
    const when = `${count(xid.count, "time")}, last ${age(now - xid.last_seen_unix_ms)} ago`;
    return h(
      "p",
      h("b", `XID ${xid.code}`),
      xid.count > 0 && ` (${when})`,
      `: ${sentence(xid.meaning)} ${xid.action}`,
    );
  });
  return [reasons, xids];
}

function table(headings, rows) {
  const cells = (tag, [first, second, ...numbers]) =>
    h(
      "tr",
      h(tag, first),
      h(tag, second),
      numbers.map((cell) => h(`${tag}.number`, cell)),
    );
  return h(
    "table",
    h("thead", cells("th", headings)),
    h(
      "tbody",
      rows.map((row) => cells("td", row)),
    ),
  );
}

function processes({ processes }) {
  if (!processes) return h("p.muted", "The list of processes could not be read.");
  if (processes.length === 0) return h("p.muted", "No process uses this GPU.");
  const row = (process) => [
    process.pid,
    owner(process.owner ?? {}) || ABSENT,
    size(process.memory_bytes),
    size(process.peak_bytes),
  ];
  return table(["Process", "Owner", "Memory", "Peak"], processes.map(row));
}

function instances({ mig_instances }) {
  const row = (mig) => [
    mig.gpu_instance,
    mig.profile,
    size(mig.nvml_used_bytes),
    size(mig.nvml_total_bytes),
  ];
  return (
    mig_instances?.length > 0 &&
    table(["MIG instance", "Profile", "Used", "Total"], mig_instances.map(row))
  );
}

function facts(gpu, now) {
  const known = (value, describe) => value != null && describe(value);
  const readAgo =
    known(gpu.cuda_sampled_at_unix_ms, (time) => `, read ${age(now - time)} ago`) || "";
  const cuda = {
    Available: `${size(gpu.cuda_free_bytes)} free of ${size(gpu.cuda_total_bytes)}${readAgo}`,
    FeatureDisabled: "Switched off by --cuda.memory.",
  };
  const rows = {
    CUDA: cuda[gpu.cuda_status] ?? sentence(gpu.cuda_reason),
    "NVML free": known(gpu.nvml_free_bytes, size),
    "SM clock": known(gpu.sm_clock_hertz, (hertz) => `${whole(hertz / 1e6)} MHz`),
    "Clock limited by": gpu.throttle_reasons?.join(", ").replaceAll("_", " "),
    "Tensor cores": known(gpu.tensor_active_pct, (value) => `${whole(value)}% active`),
    Fan: known(gpu.fan_speed_pct, (value) => `${whole(value)}%`),
    Model: gpu.name,
    "PCI address": gpu.pci_bus_id,
    UUID: gpu.uuid,
  };
  return h(
    "dl",
    Object.entries(rows).map(([name, value]) => (value ? [h("dt", name), h("dd", value)] : [])),
  );
}
