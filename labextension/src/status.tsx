import { ReactWidget, UseSignal } from "@jupyterlab/ui-components";
import * as React from "react";
import type { Feeds } from "./feed";
import { jellyfishIcon } from "./icons";
import type { State } from "./protocol";
import { Meter } from "./spend";

function Status({ state, onClick }: { state: State; onClick: () => void }) {
  const { cap, cost, notes } = state.spend;
  const running = state.counts.running ?? 0;
  const title = ["Spent by agents in this kernel", ...notes].join("\n");
  return (
    <button type="button" className="rjp-status" title={title} onClick={onClick}>
      <jellyfishIcon.react tag="span" />
      <span>{cap ? `${cost} of ${cap.limit}` : cost.replace("unknown", "Cost unknown")}</span>
      {cap && <Meter percent={cap.percent} />}
      {running > 0 && <span>· {running.toLocaleString("en")} running</span>}
    </button>
  );
}

export function createStatus(feeds: Feeds, onClick: () => void): ReactWidget {
  const status = ReactWidget.create(
    <UseSignal signal={feeds.changed}>
      {() => feeds.current?.state && <Status state={feeds.current.state} onClick={onClick} />}
    </UseSignal>,
  );
  status.addClass("jp-mod-highlighted");
  return status;
}
