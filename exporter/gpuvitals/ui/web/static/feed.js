// Follows the exporter: its WebSocket when that works, and /json while it does not.
// Every address is relative, so the web UI works behind a path prefix.

export const SPAN_MS = 300_000;
const MIN_SPACING_MS = 900;
const RETRY_MS = 2000;
const TIMEOUT_MS = 10_000;
const CHARTED = ["gpu_utilization_pct", "nvml_used_bytes", "power_watts", "temperature_celsius"];

export class Feed {
  snapshot = null;
  problem = "";
  /** Of {time, devices: Map(uuid to readings)}, oldest first. */
  points = [];
  /** By UUID, each GPU's owners when it last answered. A lost GPU no longer tells them. */
  lastOwners = new Map();

  #changed;
  #socket = null;
  #heardAt = 0;
  #oldAnswerAt = 0;
  #needsHistory = true;
  /** The exporter's clock minus ours, so that a wrong clock here does not age the data. */
  #skew = null;

  constructor(changed) {
    this.#changed = changed;
    this.#keepUp();
  }

  get now() {
    return Date.now() + (this.#skew ?? 0);
  }

  get age() {
    return this.now - this.snapshot.last_update_ms;
  }

  get interval() {
    return this.snapshot?.sample_interval_ms ?? 1000;
  }

  /** A silence longer than this is a gap in the charts, and makes the data old. */
  get patience() {
    return 2 * this.interval + 3000;
  }

  get stale() {
    return this.age > this.patience;
  }

  /** Whether it has just sent old data. An open socket proves nothing: a frozen one's stays open. */
  get answers() {
    return !this.problem && Date.now() - this.#oldAnswerAt < RETRY_MS + 1000;
  }

  async #keepUp() {
    // A connection that died without closing, as when a laptop sleeps, only shows as silence.
    if (Date.now() - this.#heardAt > Math.max(TIMEOUT_MS, this.patience)) this.#disconnect();
    try {
      if (this.#needsHistory) this.#restore(await get("history"));
      const isPushed = this.#socket?.readyState === WebSocket.OPEN && !this.stale;
      if (!isPushed) this.#accept(await get("json"));
      this.#socket ??= this.#connect();
      this.problem = "";
    } catch (error) {
      this.problem = error.message;
      this.#needsHistory = true;
    }
    this.#changed();
    setTimeout(() => this.#keepUp(), RETRY_MS);
  }

  #connect() {
    const address = new URL("ws", location.href);
    const socket = new WebSocket(address.href.replace(/^http/, "ws"));
    socket.onmessage = (message) => {
      this.#heardAt = Date.now();
      this.#accept(JSON.parse(message.data));
      this.#changed();
    };
    socket.onclose = () => this.#disconnect();
    this.#heardAt = Date.now();
    return socket;
  }

  #disconnect() {
    if (!this.#socket) return;
    this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket.close();
    this.#socket = null;
  }

  #accept(snapshot) {
    const time = snapshot.last_update_ms;
    const last = this.points.at(-1)?.time ?? -Infinity;
    if (
      this.snapshot &&
      Math.abs(time - this.now) > this.patience &&
      time !== this.snapshot.last_update_ms
    ) {
      this.#needsHistory = true; // A new sample with an odd age: one of the clocks has jumped.
    }
    this.snapshot = snapshot;
    if (this.stale) this.#oldAnswerAt = Date.now();
    for (const gpu of snapshot.devices) {
      if (gpu.nvml_status === "Available") this.lastOwners.set(gpu.uuid, gpu.owners);
    }
    if (time - last < MIN_SPACING_MS) return;
    const devices = new Map(snapshot.devices.map((gpu) => [gpu.uuid, charted((key) => gpu[key])]));
    this.points = [...this.points.filter((old) => time - old.time <= SPAN_MS), { time, devices }];
  }

  #restore({ now_ms, times_ms, devices }) {
    const points = times_ms.map((time, column) => ({
      time,
      devices: new Map(
        Object.entries(devices).map(([uuid, gpu]) => [uuid, charted((key) => gpu[key][column])]),
      ),
    }));
    // What we saw before the exporter restarted is kept.
    this.points = [...this.points.filter(({ time }) => time < (times_ms[0] ?? now_ms)), ...points];
    this.#skew = now_ms - Date.now();
    this.#needsHistory = false;
  }
}

const charted = (valueOf) => Object.fromEntries(CHARTED.map((key) => [key, valueOf(key)]));

export async function get(path) {
  // From location, since fetch refuses a base address that holds a user and password.
  const address = new URL(path, location.origin + location.pathname);
  const options = { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await fetch(address, options).catch(() => null);
  if (!response) throw new Error("The exporter does not answer");
  if (!response.ok) throw new Error(`The exporter answers with status ${response.status}`);
  return response.json().catch(() => Promise.reject(new Error("The answer is not JSON")));
}
