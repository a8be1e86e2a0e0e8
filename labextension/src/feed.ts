import type { ISessionContext } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { COMM_ID, type Request, type Run, type State, type Update } from "./protocol";

const GONE: Kernel.Status[] = ["restarting", "autorestarting", "terminating", "dead"];

/** What one notebook's kernel last said. `state` is null until it loads rejelly_nb. */
export class Feed {
  state: State | null = null;

  constructor(
    readonly notebook: NotebookPanel,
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

  get running(): Run[] {
    return this.state?.runs.filter((run) => run.status === "running") ?? [];
  }

  /** Stop runs, and the cells that started them. */
  async stop(runs: Run[]): Promise<void> {
    for (const run of runs) {
      this.send({ action: "stop", run: run.id });
    }
    if (runs.some((run) => run.cellId && run.cellId === this.state?.blockingCellId)) {
      await this.kernel?.interrupt();
    }
  }

  private get kernel(): Kernel.IKernelConnection | null {
    return this.notebook.sessionContext.session?.kernel ?? null;
  }

  private update(state: State | null): void {
    this.state = state;
    this.onChange();
  }

  private onMessage(_: ISessionContext, message: KernelMessage.IMessage): void {
    if (KernelMessage.isCommMsgMsg(message) && message.content.comm_id === COMM_ID) {
      this.update((message.content.data as unknown as Update).panel);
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
    // A restart or a shutdown cancels the request, and then there is nothing to show.
    const reply = await kernel.requestCommInfo({ target_name: COMM_ID }).catch(() => null);
    if (kernel === this.kernel && reply?.content.status === "ok") {
      if (COMM_ID in reply.content.comms) {
        this.send({ action: "refresh" });
      }
    }
  }

  /** Not through `createComm`, which opens a subshell and serves only one connection a kernel. */
  private send(data: Request): void {
    this.kernel?.sendShellMessage(
      KernelMessage.createMessage<KernelMessage.ICommMsgMsg<"shell">>({
        msgType: "comm_msg",
        channel: "shell",
        session: this.kernel.clientId,
        content: { comm_id: COMM_ID, data },
      }),
    );
  }
}

/** A feed for each open notebook. `changed` is about the active one. */
export class Feeds {
  readonly changed = new Signal<this, void>(this);
  private readonly feeds = new WeakMap<NotebookPanel, Feed>();

  constructor(private readonly tracker: INotebookTracker) {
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
    const feed = this.feeds.get(notebook) ?? new Feed(notebook, announce);
    this.feeds.set(notebook, feed);
    return feed;
  }
}
