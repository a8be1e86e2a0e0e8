import { caretRightIcon, ReactWidget, UseSignal } from "@jupyterlab/ui-components";
import * as React from "react";
import type { Feed, Feeds } from "./feed";
import { jellyfishIcon } from "./icons";
import type { State } from "./protocol";
import { countRuns, Runs } from "./runs";
import { Costs, Total } from "./spend";

function Section(props: { title: string; count?: number; children: React.ReactNode }) {
  return (
    <details className="rjp-section" open>
      <summary>
        <caretRightIcon.react tag="span" />
        <h3>{props.title}</h3>
        {!!props.count && <span className="rjp-count">{props.count.toLocaleString("en")}</span>}
      </summary>
      {props.children}
    </details>
  );
}

function Scope({ state }: { state: State }) {
  if (!state.scopeSize) {
    return (
      <p className="rjp-hint">
        Give every run a value: <code>%equip_scope team="ops"</code>
      </p>
    );
  }
  return (
    <>
      <dl className="rjp-scope">
        {state.scope.map(([key, value]) => (
          <React.Fragment key={key}>
            <dt title={key}>{key}</dt>
            <dd title={value}>{value}</dd>
          </React.Fragment>
        ))}
      </dl>
      {state.scopeSize > state.scope.length && (
        <p className="rjp-hint">
          <code>%equip_scope</code> shows the rest.
        </p>
      )}
    </>
  );
}

function Overview({ feed, state }: { feed: Feed; state: State }) {
  const runs = countRuns(state);
  return (
    <>
      <Total spend={state.spend} />
      {state.agents.length > 0 && (
        <Section title="Cost">
          <Costs state={state} />
        </Section>
      )}
      <Section title="Scope">
        <Scope state={state} />
      </Section>
      <Section title="Runs" count={runs}>
        {runs ? (
          <Runs feed={feed} state={state} />
        ) : (
          <p className="rjp-hint">
            None yet. Write an agent in an <code>%%agent</code> or <code>%%prompt</code> cell, and
            run it.
          </p>
        )}
      </Section>
    </>
  );
}

function Empty({ feed, newNotebook }: { feed: Feed | null; newNotebook: () => void }) {
  return (
    <div className="rjp-empty">
      <jellyfishIcon.react tag="span" width="44px" />
      <h3>Agent runs and their cost</h3>
      {feed ? (
        <p>
          To follow this notebook's agents, run <code>%load_ext rejelly_nb</code> in a cell.
        </p>
      ) : (
        <p>Open a notebook to follow its agents, or start from an example.</p>
      )}
      <button type="button" className="jp-mod-styled jp-mod-accept" onClick={newNotebook}>
        New agent notebook
      </button>
    </div>
  );
}

function Panel({ feed, newNotebook }: { feed: Feed | null; newNotebook: () => void }) {
  return (
    <>
      <header className="rjp-title">
        <h2>Agents</h2>
        <span>{feed?.notebook.title.label}</span>
      </header>
      <div className="rjp-body">
        {feed?.state ? (
          <Overview key={feed.notebook.id} feed={feed} state={feed.state} />
        ) : (
          <Empty feed={feed} newNotebook={newNotebook} />
        )}
      </div>
    </>
  );
}

export function createPanel(feeds: Feeds, newNotebook: () => void): ReactWidget {
  const panel = ReactWidget.create(
    <UseSignal signal={feeds.changed}>
      {() => <Panel feed={feeds.current} newNotebook={newNotebook} />}
    </UseSignal>,
  );
  panel.id = "rejelly-nb-panel";
  panel.addClass("rjp-panel");
  panel.title.icon = jellyfishIcon;
  panel.title.caption = "Agents";
  return panel;
}
