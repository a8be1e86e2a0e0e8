/** The messages of rejelly_nb/notebook/panel/feed.py. The kernel words every amount. */

export const COMM_ID = "rejelly_nb.panel.2";

export type Status = "running" | "ok" | "error" | "over_budget" | "cancelled";

export interface Run {
  id: string;
  /** Runs that started later have a higher one. */
  order: number;
  name: string;
  detail: string;
  status: Status;
  /** The execution count of the cell that started the run. */
  cell: number | null;
  cellId: string | null;
  time: string;
  cost: string;
}

/** The usage of one agent, model or tool. `share` is its part of the known cost, from 0 to 1. */
export interface Line {
  name: string;
  depth: number;
  tokens: string;
  cost: string;
  share: number;
}

export interface Spend {
  cost: string;
  tokens: string;
  notes: string[];
  cap: { limit: string; percent: number } | null;
}

export interface State {
  spend: Spend;
  agents: Line[];
  sources: Line[];
  linesLeftOut: number;
  scope: [key: string, value: string][];
  scopeSize: number;
  /** The newest runs of each status. `counts` covers them all. */
  runs: Run[];
  counts: Partial<Record<Status, number>>;
  /** The cells that go on, with no run in progress just now. */
  pauses: Run[];
  /** What search looks through, as JSON, by run id. Each is sent once, and again if asked for. */
  texts: Record<string, string>;
  /** The executing cell, if it has started runs and no message can reach it before it ends. */
  blockingCell: number | null;
}

/** `null` says that the IPython extension was unloaded. */
export type Update = { panel: State | null };

export type Request =
  | { action: "refresh" }
  | { action: "stop"; run: string; cell: number | null }
  | { action: "stop_all" };
