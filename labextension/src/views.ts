/**
 * Keeps each live view in its cell. JupyterLab alone forgets where a view goes when the page is
 * reloaded, and saves only a widget's id. rejelly_nb/widgets/keeper.py sends these messages.
 */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import type { ISessionContext } from "@jupyterlab/apputils";
import type { CodeCell, ICodeCellModel } from "@jupyterlab/cells";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { GONE, sendToComm } from "./feed";

const COMM_ID = "rejelly_nb.views.1";
const WIDGET = "application/vnd.jupyter.widget-view+json";
const MS_BETWEEN_CHECKS = 2000;
/** After how many checks in a row that find a widget missing, the page asks for a new one. */
const RENEW_AFTER = [3, 6, 9];

/** The execution of a cell that a view belongs to. Times are in seconds since 1970. */
interface Home {
  cellId: string;
  request: string;
  count: number;
  began: number;
}

interface View {
  id: string;
  /** Null once the view has ended. */
  widgetId: string | null;
  /** HTML and text that need no kernel: the final view, or else the last state. */
  still: Record<string, string>;
  /** The running view as HTML, if the kernel can't answer a request for the widget. */
  standIn: Record<string, string> | null;
  home: Home | null;
  time: number;
}

type Label = { view: string; ended: boolean };
type Place = { cell: ICodeCellModel; index: number };

/** JupyterLab's own cells pass an origin, which the declared interface leaves out. */
interface SilentOutputs {
  updateOutputs(start: number, end: number, outputs: object[], origin: string): void;
}

class Views {
  private readonly live = new Map<string, View>();
  private readonly ended = new Set<string>();
  /** When the latest execution began that this page has taken over, by cell id. */
  private readonly adopted = new Map<string, number>();
  /** How many checks in a row have found each view without its widget, by view id. */
  private undrawn = new Map<string, number>();

  constructor(private readonly notebook: NotebookPanel) {
    const session = notebook.sessionContext;
    session.iopubMessage.connect(this.onMessage, this);
    session.statusChanged.connect(this.onStatus, this);
    session.kernelChanged.connect(this.endAll, this);
    notebook.context.saveState.connect(this.onSave, this);
    const checks = setInterval(() => this.renewUndrawn(), MS_BETWEEN_CHECKS);
    notebook.disposed.connect(() => {
      clearInterval(checks);
      Signal.disconnectReceiver(this);
    });
  }

  private onMessage(_: ISessionContext, message: KernelMessage.IMessage): void {
    if (!KernelMessage.isCommMsgMsg(message) || message.content.comm_id !== COMM_ID) {
      return;
    }
    const view = message.content.data as unknown as View;
    this.show(view);
    if (view.widgetId) {
      this.live.set(view.id, view);
    } else {
      this.live.delete(view.id);
      this.ended.add(view.id);
    }
  }

  /**
   * A page that is slow to load misses its one chance to fetch the kernel's widgets while a cell
   * runs, and shows "Loading widget..." in place of each view. A new widget needs no fetch.
   */
  private renewUndrawn(): void {
    const before = this.undrawn;
    this.undrawn = new Map();
    for (const cell of this.live.size ? this.codeCells() : []) {
      for (const place of placesIn(cell.model)) {
        const id = labelAt(place)?.view;
        if (id && lacksWidget(cell, place)) this.undrawn.set(id, (before.get(id) ?? 0) + 1);
      }
    }
    for (const [id, checks] of this.undrawn) {
      const widgetId = this.live.get(id)?.widgetId;
      if (widgetId && RENEW_AFTER.includes(checks)) {
        sendToComm(this.notebook, widgetId, { method: "custom", content: { action: "renew" } });
      }
    }
  }

  private onStatus(_: ISessionContext, status: Kernel.Status): void {
    if (GONE.includes(status)) {
      this.endAll();
    }
  }

  private endAll(): void {
    for (const view of this.live.values()) {
      for (const { cell, index } of this.placesOf(view)) {
        cell.outputs.set(index, stillOutput(view));
      }
    }
    this.live.clear();
  }

  /** The file gets the last state. The change is silent, so the page keeps showing the widget. */
  private onSave(_: unknown, state: string): void {
    for (const view of state === "started" ? this.live.values() : []) {
      for (const { cell, index } of this.placesOf(view)) {
        const file = cell.sharedModel as unknown as SilentOutputs;
        file.updateOutputs(index, index + 1, [stillOutput(view)], "silent-change");
      }
    }
  }

  private show(view: View): void {
    const home = this.homeOf(view);
    const standIn = requestOf(home) === view.home?.request ? null : view.standIn;
    const output = standIn ? { ...stillOutput(view), data: standIn } : outputOf(view);
    if (home && view.home && !this.placesOf(view).length && this.makeRoom(home, view, view.home)) {
      home.model.outputs.add(output);
    }
    const places = this.placesOf(view);
    for (const { cell, index } of places.filter((place) => standIn || !isUpToDate(place, view))) {
      cell.outputs.set(index, output);
    }
    // The page and the kernel may each have brought back a view that was cleared.
    const twins = places.filter(({ cell }) => cell === home?.model);
    for (const { cell, index } of twins.slice(0, -1).reverse()) {
      cell.outputs.remove(index);
    }
    for (const cell of new Set(view.widgetId ? places.map(({ cell }) => cell) : [])) {
      trust(cell, view);
    }
  }

  /** Ready a cell for its view. False if it has since been run again, or saved without the view. */
  private makeRoom(cell: CodeCell, view: View, home: Home): boolean {
    const saved = Date.parse(this.notebook.context.contentsModel?.last_modified ?? "") / 1000;
    const dismissed = !view.widgetId && (this.ended.has(view.id) || view.time < saved);
    const ownRequest = requestOf(cell);
    const latest = this.adopted.get(home.cellId) ?? 0;
    if (dismissed || (ownRequest ? ownRequest !== home.request : home.began < latest)) {
      return false;
    }
    if (!ownRequest && home.began > Math.max(saved, latest)) {
      cell.model.clearExecution(); // what the file holds is from an earlier execution
      cell.model.executionCount = home.count;
      cell.model.trusted = true;
    }
    this.adopted.set(home.cellId, home.began);
    return true;
  }

  private homeOf(view: View): CodeCell | undefined {
    return this.codeCells().find(({ model }) => model.id === view.home?.cellId);
  }

  private codeCells(): CodeCell[] {
    return this.notebook.content.widgets.filter(({ model }) => model.type === "code") as CodeCell[];
  }

  private placesOf(view: View): Place[] {
    return this.codeCells().flatMap(({ model }) =>
      placesIn(model).filter((place) => labelAt(place)?.view === view.id),
    );
  }
}

/** The id of this page's own latest request to run the cell. A reloaded page has none. */
function requestOf(cell: CodeCell | undefined): string | undefined {
  return cell?.outputArea.future?.msg.header.msg_id;
}

function placesIn(cell: ICodeCellModel): Place[] {
  return Array.from({ length: cell.outputs.length }, (_, index) => ({ cell, index }));
}

/** Whether JupyterLab shows its own words for a widget that it lacks. A closed one shows none. */
function lacksWidget(cell: CodeCell, { index }: Place): boolean {
  const node = cell.outputArea?.widgets[index]?.node.querySelector(".jp-OutputArea-output");
  return !!node?.isConnected && !node.querySelector(".rj-view") && !!node.textContent;
}

function labelAt({ cell, index }: Place): Label | undefined {
  return cell.outputs.get(index).metadata.rejelly_nb as Label | undefined;
}

function isUpToDate(place: Place, view: View): boolean {
  const widget = place.cell.outputs.get(place.index).data[WIDGET] as { model_id?: string };
  return view.widgetId ? widget?.model_id === view.widgetId : !!labelAt(place)?.ended;
}

/** Only a trusted cell shows widgets. A cell with rich outputs from the file stays untrusted. */
function trust(cell: ICodeCellModel, view: View): void {
  const isPlain = ({ index }: Place) => ["stream", "error"].includes(cell.outputs.get(index).type);
  if (placesIn(cell).every((place) => isPlain(place) || labelAt(place)?.view === view.id)) {
    cell.trusted = true;
  }
}

function stillOutput(view: View) {
  const rejelly_nb: Label = { view: view.id, ended: !view.widgetId };
  return { output_type: "display_data", data: view.still, metadata: { rejelly_nb } };
}

function outputOf(view: View) {
  const widget = { model_id: view.widgetId, version_major: 2, version_minor: 1 };
  const output = stillOutput(view);
  return view.widgetId ? { ...output, data: { ...view.still, [WIDGET]: widget } } : output;
}

export const viewsPlugin: JupyterFrontEndPlugin<void> = {
  id: "rejelly-nb:views",
  description: "Keeps the views under cells across a reload of the page or the kernel's end.",
  autoStart: true,
  requires: [INotebookTracker],
  activate: (_, tracker: INotebookTracker) => {
    tracker.forEach((notebook) => void new Views(notebook));
    tracker.widgetAdded.connect((_, notebook) => new Views(notebook));
  },
};
