// What the Rust side packs into the page. Times are nanoseconds from the start of their file.

type Maybe = number | null;
type Basis = "measured" | "sampled" | null;

interface Data {
  version: string;
  report: JobReport;
  /** For each finding, a time and a length. */
  moments: ([number, number] | null)[];
  steps: string | null;
  runtime_waits: string | null;
  kernels: { symbol: string | null; name: string; short: string; communication: boolean }[];
  timeline: Legend;
  about_sites: string | null;
  flame: Flame;
}

interface Legend {
  files: { name: string; host: string | null; start_time: string | null; extent: [number, number] }[];
  groups: Group[];
  lanes: Lane[];
  threads: [group: number, tid: number, name: string | null][];
  queues: { group: number; id: number; gpu_id: Maybe }[];
  markers: string[];
  names: string[];
  details: string[];
  spans: number;
  grain_ns: number;
  not_drawn: number;
}

interface Group {
  file: number;
  pid: Maybe;
  rank: Maybe;
  program: string | null;
  exit_ns: Maybe;
}

type Kind = "lost" | "unwatched" | "event" | "marker" | "call" | "idle" | "kernel" | "barrier" | "sample" | "copy";
type Hue = Kind | "communication" | "failed";
type Look = "measured" | "failed" | "bounded" | "sampled" | "open" | "instant";

interface Lane {
  group: number;
  kind: Kind;
  id: number;
  look: Look;
}

interface Flame {
  frames: { name: string; short: string; python: boolean; operator: string | null }[];
  paths: { frames: number[]; cut: boolean; line: Maybe }[];
  processes: { name: string; pid: number }[];
  leaves: Leaf[];
  left_out_ns: number;
  estimates_dispatches: boolean;
}

interface Leaf {
  process: number;
  path: Maybe;
  idle: boolean;
  kernel: Maybe;
  dispatches: number;
  time_ns: number;
  basis: Basis;
}

interface Finding {
  id: string;
  text: string;
  cost_ns: Maybe;
  symbol?: string;
  name?: string;
  rank?: number;
  pid?: number;
  gpu_id?: number;
}

interface Steps {
  count: number;
  median_ns: Maybe;
  times: [start: number, length: number][];
  numbers: number[];
  open: [start: number, length: number] | null;
}

interface Load {
  busy_percent: Maybe;
  exposed_communication_percent: Maybe;
}

interface Whose {
  pid: number;
  rank: Maybe;
}

interface JobReport {
  duration_ns: number;
  window_ns: [number, number] | null;
  complete: boolean;
  notices: string[];
  verdicts: { text: string[] }[];
  findings: Finding[];
  steps: Steps;
  gpus: (Load & { gpu_id: Maybe; gpu_index: Maybe; host: string | null; name: string | null; rank: Maybe; dispatches: number; basis: Basis; steady: Load })[];
  processes: (Whose & { host: string | null; label: string | null; command: string | null; uses_gpu: boolean; dispatches: number; communication_percent: Maybe; steps: Steps })[];
  sites: { function: string | null; file: string | null; line: Maybe; kind: string | null; offset: string | null; dispatches: Maybe; time_ns: Maybe; time_percent: Maybe; idle_ns: Maybe; idle_percent: Maybe; syncs: Maybe; allocated_bytes: Maybe }[];
  operators: { operator: string; dispatches: number; basis: Basis; time_ns: Maybe; time_percent: Maybe }[];
  kernels: { symbol: string | null; kernel: string | null; dispatches: number; untimed: number; unfinished: number; basis: Basis; time_ns: Maybe; time_percent: Maybe; time_percent_range: [number, number] | null; samples: Maybe }[];
  calls: { domain: string; name: string; calls: number; runtime_waits: number; errors: number; time_ns: Maybe; longest_ns: Maybe }[];
  markers: { text: string; count: number; time_ns: Maybe }[];
  copies: { direction: string | null; copies: number; bytes: Maybe; measured: number; time_ns: Maybe; bytes_per_s: Maybe }[];
  memory: (Whose & { gpu_id: Maybe; space: string | null; allocations: number; frees: number; allocated_bytes: number; peak_change_bytes: number; change_bytes: number; over_time: [number, number][] })[];
  collectives: { name: string; world_size: Maybe; calls: number; bytes: Maybe; basis: Basis; time_ns: Maybe; bytes_per_s: Maybe }[];
  lost: { what: string; count: Maybe; cause: string }[];
  not_watched: { what: string; cause: string; longest_ns: number }[];
}

// What the scripts make of it.

/** A column for each field of `Span` in spans.rs. A span is known by its place in them. */
type Spans = Record<"lane" | "name" | "detail" | "index" | "path" | "more", Uint32Array> &
  Record<"start" | "end" | "lead" | "link", Float64Array>;

/** Spans in order of start. `reach` is the latest end so far, so it can be searched. */
interface Run {
  spans: Uint32Array;
  reach: Float64Array;
}

/** One line of the timeline. */
interface Row extends Run {
  group: number;
  /** Only a track's first row, and one of another sort than the row above, has a label. */
  label: string;
  startsTrack: boolean;
  kind: Kind;
  /** Its top, or -1 if its process is hidden. */
  y: number;
  /** Those that the search found. */
  found?: Run;
}

/** What the timeline shows. */
interface Scene {
  from: number;
  to: number;
  width: number;
  height: number;
  /** The width of the labels. */
  gutter: number;
  scroll: number;
  bands: { group: number; y: number; height: number }[];
  /** The selected span, and then those linked to it. */
  chosen: number[];
  /** The time that a finding is about. */
  shaded?: [from: number, to: number];
}
