// The states of jobs, GPUs and the node: their names, their levels and their order.

/** Most urgent first, as in formatters.py. */
const STATES = new Map([
  ["hung", { label: "Hung", level: "critical" }],
  ["failed", { label: "Failed", level: "critical" }],
  ["straggler", { label: "Straggler", level: "warning" }],
  ["slow", { label: "Slow", level: "warning" }],
  ["unknown", { label: "No verdict", level: "unknown" }],
  ["suspended", { label: "Suspended", level: "unknown" }],
  ["healthy", { label: "Healthy", level: "ok" }],
  ["starting", { label: "Starting", level: "unknown" }],
  ["cancelled", { label: "Cancelled", level: "unknown" }],
  ["finished", { label: "Finished", level: "ok" }],
]);

export const HEALTH = {
  ok: ["ok", "OK"],
  degraded: ["warning", "Degraded"],
  failed: ["critical", "Failed"],
};

export const healthLevel = (state) => HEALTH[state]?.[0] ?? "unknown";

/** Of a job or a period of its timeline. A state that only a newer exporter knows is unknown. */
export const stateOf = ({ verdict }) => STATES.get(verdict.state) ?? STATES.get("unknown");

export const isAlarm = ({ level }) => level === "critical" || level === "warning";

/** A job that has just failed stays among the running ones, so a death is no recovery. */
export function byUrgency(jobs) {
  const matters = (job) => job.running || stateOf(job).level === "critical";
  const urgency = (job) => [...STATES.values()].indexOf(stateOf(job));
  return [...jobs].sort((a, b) => matters(b) - matters(a) || urgency(a) - urgency(b));
}
