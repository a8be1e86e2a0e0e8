import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { ISessionContext } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { COMM_ID, type Request, type Run, type State, type Update } from "./protocol";

type CommData = KernelMessage.ICommMsgMsg["content"]["data"];

export const GONE: Kernel.Status[] = ["restarting", "autorestarting", "terminating", "dead"];

/** What one notebook's kernel last said. `state` is null until it loads rejelly_nb. */
export class Feed {
  state: State | null = null;
  /** What search looks through, in lower case, by run id. */
  texts = new Map<string, string>();
  /** Whether this connection has yet to learn if the kernel has the comm. */
  private isUnsure = false;

  constructor(
    readonly notebook: NotebookPanel,
    private readonly shell: JupyterFrontEnd.IShell,
    private readonly onChange: () => void,
  ) {
    const session = notebook.sessionContext;
    session.iopubMessage.connect(this.onMessage, this);
    session.statusChanged.connect(this.onStatus, this);
    session.kernelChanged.connect(this.onKernel, this);
    session.connectionStatusChanged.connect(this.refresh, this);
    notebook.context.pathChanged.connect(onChange, this);
    notebook.disposed.connect(() => Signal.disconnectReceiver(this));
    void this.refresh();
  }

  get canStop(): boolean {
    return !!(this.state?.counts.running || this.state?.pauses.length);
  }

  get latest(): Run | undefined {
    return [...(this.state?.runs ?? [])].sort((a, b) => b.order - a.order)[0];
  }

  /** The notebook, brought to the front: a file of another kind may be covering it. */
  reveal(): NotebookPanel {
    this.shell.activateById(this.notebook.id);
    return this.notebook;
  }

  /** The message names the cell too, since a loop may have gone on to its next run. */
  async stop({ id, cell }: Run): Promise<void> {
    this.send({ action: "stop", run: id, cell });
    if (cell !== null && cell === this.state?.blockingCell) {
      await this.kernel?.interrupt();
    }
  }

  async stopAll(): Promise<void> {
    this.send({ action: "stop_all" });
    if (this.state && this.state.blockingCell !== null) {
      await this.kernel?.interrupt();
    }
  }

  private get kernel(): Kernel.IKernelConnection | null {
    return this.notebook.sessionContext.session?.kernel ?? null;
  }

  private update(state: State | null): void {
    const textOf = (id: string) => state?.texts[id]?.toLowerCase() ?? this.texts.get(id) ?? "";
    this.texts = new Map(state?.runs.map(({ id }) => [id, textOf(id)]));
    this.state = state;
    this.onChange();
  }

  private onMessage(_: ISessionContext, message: KernelMessage.IMessage): void {
    if (KernelMessage.isCommMsgMsg(message) && message.content.comm_id === COMM_ID) {
      this.update((message.content.data as unknown as Update).panel);
      // While a cell runs, this comes long before the reply that `refresh` waits for.
      this.settle(this.state !== null);
    }
  }

  private onStatus(_: ISessionContext, status: Kernel.Status): void {
    if (GONE.includes(status)) {
      this.update(null);
    }
  }

  private onKernel(): void {
    this.update(null);
    void this.refresh();
  }

  /** An idle kernel says nothing unasked. One without the comm would log a message as an error. */
  private async refresh(): Promise<void> {
    const kernel = this.kernel;
    if (kernel?.connectionStatus !== "connected") {
      return;
    }
    this.isUnsure = true;
    // A restart or a shutdown cancels the request, and then there is nothing to show.
    const reply = await kernel.requestCommInfo({ target_name: COMM_ID }).catch(() => null);
    if (kernel === this.kernel && reply?.content.status === "ok") {
      this.settle(COMM_ID in reply.content.comms);
    }
  }

  /** Ask once for what the kernel said before this connection: the texts, and the live views. */
  private settle(hasComm: boolean): void {
    if (this.isUnsure && hasComm) this.send({ action: "refresh" });
    this.isUnsure = false;
  }

  private send(data: Request): void {
    sendToComm(this.notebook, COMM_ID, data);
  }
}

/** Not through `createComm`, which opens a subshell and serves only one connection a kernel. */
export function sendToComm(notebook: NotebookPanel, commId: string, data: CommData): void {
  const kernel = notebook.sessionContext.session?.kernel;
  kernel?.sendShellMessage(
    KernelMessage.createMessage<KernelMessage.ICommMsgMsg<"shell">>({
      msgType: "comm_msg",
      channel: "shell",
      session: kernel.clientId,
      content: { comm_id: commId, data },
    }),
  );
}

/** A feed for each open notebook. `changed` is about the active one. */
export class Feeds {
  readonly changed = new Signal<this, void>(this);
  private readonly feeds = new WeakMap<NotebookPanel, Feed>();

  constructor(
    private readonly tracker: INotebookTracker,
    private readonly shell: JupyterFrontEnd.IShell,
  ) {
    tracker.forEach((notebook) => void this.of(notebook));
    tracker.widgetAdded.connect((_, notebook) => this.of(notebook));
    tracker.currentChanged.connect(() => this.changed.emit());
  }

  get current(): Feed | null {
    const notebook = this.tracker.currentWidget;
    return notebook && !notebook.isDisposed ? this.of(notebook) : null;
  }

  private of(notebook: NotebookPanel): Feed {
    const announce = () => notebook === this.tracker.currentWidget && this.changed.emit();
    const feed = this.feeds.get(notebook) ?? new Feed(notebook, this.shell, announce);
    this.feeds.set(notebook, feed);
    return feed;
  }
}
