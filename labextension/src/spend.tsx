import * as React from "react";
import type { Line, Spend, State } from "./protocol";

const NEARLY_FULL_PERCENT = 80;

export function Meter({ percent }: { percent: number }) {
  return (
    <span className="rjp-meter" data-nearly-full={percent >= NEARLY_FULL_PERCENT} aria-hidden>
      <span style={{ width: `${percent}%` }} />
    </span>
  );
}

export function Total({ spend }: { spend: Spend }) {
  const { cap, cost, notes, tokens } = spend;
  return (
    <div className="rjp-total">
      <p className="rjp-amount">
        <strong>{cost}</strong> <span>{cap ? `of ${cap.limit}` : "spent"}</span>
      </p>
      {cap && <Meter percent={cap.percent} />}
      <p className="rjp-facts">
        <span>{tokens || 0} tokens</span>
        {cap ? (
          <span>{cap.percent > 0 && cap.percent < 1 ? "<1" : Math.floor(cap.percent)}% of cap</span>
        ) : (
          <span>
            Set a cap: <code>%budget 5</code>
          </span>
        )}
      </p>
      {notes.map((note) => (
        <p className="rjp-note" key={note}>
          {note}
        </p>
      ))}
    </div>
  );
}

/** A name that must wrap does so between its words. */
function Name({ name }: { name: string }) {
  return name.split(/(?<=[_/:])/).map((word, place) => (
    // biome-ignore lint/suspicious/noArrayIndexKey: a word may come twice
    <React.Fragment key={place}>
      {word}
      <wbr />
    </React.Fragment>
  ));
}

function Lines({ heading, lines }: { heading: string; lines: Line[] }) {
  return (
    <tbody>
      <tr>
        <th>{heading}</th>
        <th>
          <span>Tokens</span>
          <span>Cost</span>
        </th>
      </tr>
      {lines.map((line, place) => (
        // biome-ignore lint/suspicious/noArrayIndexKey: one name may stand under several parents
        <tr key={place} style={{ backgroundSize: `${line.share * 100}%` }}>
          <td style={{ paddingLeft: line.depth * 12 }}>
            <Name name={line.name} />
          </td>
          <td>
            <span>{line.tokens}</span>
            <span>{line.cost}</span>
          </td>
        </tr>
      ))}
    </tbody>
  );
}

export function Costs({ state }: { state: State }) {
  return (
    <>
      <table className="rjp-costs">
        <Lines heading="Agent" lines={state.agents} />
        <Lines heading="Model or tool" lines={state.sources} />
      </table>
      {state.linesLeftOut > 0 && (
        <p className="rjp-hint">
          {state.linesLeftOut} more in <code>cost_summary()</code>
        </p>
      )}
    </>
  );
}
