import { searchIcon } from "@jupyterlab/ui-components";
import * as React from "react";
import { goToCell } from "./cells";
import type { Feed } from "./feed";
import type { Run, State, Status } from "./protocol";

const WORDS: Record<Status, string> = {
  running: "Running",
  ok: "Done",
  error: "Failed",
  over_budget: "Over budget",
  cancelled: "Stopped",
};
const STATUSES = Object.keys(WORDS) as Status[];

/** Strokes on a 14 × 14 grid. Each status has its own shape, so colour is never the only sign. */
const SHAPES: Record<Status, string> = {
  running: "M7 2a5 5 0 1 0 5 5",
  ok: "M2.5 7.5l3 3 6-7",
  error: "M3.5 3.5l7 7M10.5 3.5l-7 7",
  over_budget: "M7 2.5v5.5M7 11.2v.1",
  cancelled: "M3.5 3.5h7v7h-7z",
};

export const countRuns = (state: State): number =>
  Object.values(state.counts).reduce((sum, count) => sum + count, 0);

function StatusMark({ status }: { status: Status }) {
  return (
    <svg className="rjp-mark" data-status={status} viewBox="0 0 14 14" role="img">
      <title>{WORDS[status]}</title>
      <path d={SHAPES[status]} />
    </svg>
  );
}

function RunRow({ run, feed }: { run: Run; feed: Feed }) {
  return (
    <li className="rjp-run" data-status={run.status}>
      <button
        type="button"
        className="rjp-go"
        title={[run.name, run.detail, run.id && `Run ${run.id}`, "Click to go to its cell."]
          .filter(Boolean)
          .join("\n")}
        onClick={() => goToCell(feed.reveal(), run)}
      >
        <StatusMark status={run.status} />
        <span className="rjp-run-name">
          <bdi>{run.name}</bdi>
          {run.cell !== null && <span className="rjp-cell">[{run.cell}]</span>}
        </span>
        <span className="rjp-run-cost">{run.cost}</span>
        <bdi className="rjp-run-detail">{run.detail || WORDS[run.status]}</bdi>
        <span className="rjp-run-time">{run.time}</span>
      </button>
      {run.status === "running" && (
        <button
          type="button"
          className="rjp-stop"
          title="Stop this run, and the cell that started it"
          // A press counts even if the costs above grow, and move the button from under it.
          onPointerDown={(event) => event.currentTarget.setPointerCapture(event.pointerId)}
          // By the second click of two, another cell's button may have moved up to this place.
          onClick={(event) => event.detail < 2 && feed.stop(run)}
        >
          Stop
        </button>
      )}
    </li>
  );
}

function matches(run: Run, query: string, feed: Feed): boolean {
  const shown = `${run.name} ${run.detail} ${run.id}`.toLowerCase();
  const json = feed.texts.get(run.id) ?? "";
  const words = query.toLowerCase().split(/\s+/);
  return words.every(
    (word) => shown.includes(word) || json.includes(JSON.stringify(word).slice(1, -1)),
  );
}

/** A loop's runs take turns in one element, so that a click on Stop can span two of them. */
function keyOf(run: Run, runs: Run[]): string {
  const together = runs.filter((other) => other.status === "running" && other.cell === run.cell);
  return run.status === "running" ? `${run.cell}:${together.indexOf(run)}` : run.id;
}

/** What can be stopped comes first, and stays in its cell's place as runs come and go. */
function inOrder(state: State): Run[] {
  const going = [...state.pauses, ...state.runs.filter((run) => run.status === "running")];
  going.sort((a, b) => (b.cell ?? 0) - (a.cell ?? 0));
  return [...going, ...state.runs.filter((run) => run.status !== "running")];
}

export function Runs({ feed, state }: { feed: Feed; state: State }) {
  const [query, setQuery] = React.useState("");
  const [status, setStatus] = React.useState<Status | "">("");
  const hasStatus = (run: Run) => !status || run.status === status;
  const found = inOrder(state).filter((run) => hasStatus(run) && matches(run, query, feed));
  const listed = state.runs.filter(hasStatus);
  const unlisted = (status ? (state.counts[status] ?? 0) : countRuns(state)) - listed.length;
  return (
    <>
      <div className="rjp-filters">
        <label className="rjp-search">
          <searchIcon.react tag="span" />
          <input
            type="search"
            placeholder="Search"
            aria-label="Search runs"
            value={query}
            onChange={(event) => setQuery(event.target.value)}
          />
        </label>
        <select
          aria-label="Status"
          value={status}
          onChange={(event) => setStatus(event.target.value as Status | "")}
        >
          <option value="">All</option>
          {STATUSES.map((each) => (
            <option key={each} value={each}>
              {WORDS[each]} ({(state.counts[each] ?? 0).toLocaleString("en")})
            </option>
          ))}
        </select>
      </div>
      <ul className="rjp-runs">
        {found.map((run) => (
          <RunRow key={keyOf(run, found)} run={run} feed={feed} />
        ))}
      </ul>
      {!found.length && <p className="rjp-hint">No listed run matches.</p>}
      {unlisted > 0 && (
        <p className="rjp-hint">
          {unlisted.toLocaleString("en")} more not listed. <code>usage_frame()</code> has every
          call.
        </p>
      )}
    </>
  );
}
