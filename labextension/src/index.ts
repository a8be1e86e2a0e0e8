import { ILayoutRestorer, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { EditorExtensionRegistry, IEditorExtensionRegistry } from "@jupyterlab/codemirror";
import { ILauncher } from "@jupyterlab/launcher";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";
import { addCommands, Commands } from "./commands";
import { Feeds } from "./feed";
import { highlighting } from "./highlight";
import { jellyfishUrl } from "./icons";
import { createPanel } from "./panel";
import { createStatus } from "./status";
import { viewsPlugin } from "./views";

/** All but the notebooks is optional: Jupyter Notebook has no launcher and no status bar. */
const panelPlugin: JupyterFrontEndPlugin<void> = {
  id: "rejelly-nb:panel",
  description: "Shows the active notebook's agent runs and spend.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [IStatusBar, ICommandPalette, ILauncher, ILayoutRestorer],
  activate: (
    app,
    tracker: INotebookTracker,
    statusBar: IStatusBar | null,
    palette: ICommandPalette | null,
    launcher: ILauncher | null,
    restorer: ILayoutRestorer | null,
  ) => {
    const feeds = new Feeds(tracker, app.shell);
    const run = (command: string) => () => void app.commands.execute(command);
    const panel = createPanel(feeds, run(Commands.newNotebook));
    app.shell.add(panel, "right", { rank: 50 });
    restorer?.add(panel, panel.id);
    statusBar?.registerStatusItem("rejelly-nb:spend", {
      item: createStatus(feeds, run(Commands.showPanel)),
      align: "left",
      rank: 10,
      isActive: () => !!feeds.current?.state,
      activeStateChanged: feeds.changed,
    });
    addCommands(app, feeds, panel.id);
    for (const command of Object.values(Commands)) {
      palette?.addItem({ command, category: "Agents" });
    }
    launcher?.add({
      command: Commands.newNotebook,
      args: { isLauncher: true },
      category: "Notebook",
      kernelIconUrl: jellyfishUrl,
      rank: 1,
    });
  },
};

const highlightPlugin: JupyterFrontEndPlugin<void> = {
  id: "rejelly-nb:highlight",
  description: "Highlights %%agent and %%prompt cells.",
  autoStart: true,
  requires: [IEditorExtensionRegistry],
  activate: (_, registry: IEditorExtensionRegistry) => {
    registry.addExtension({
      name: "rejelly-nb:highlight",
      // Cells are inline editors; files are not.
      factory: ({ inline }) =>
        inline ? EditorExtensionRegistry.createImmutableExtension(highlighting) : null,
    });
  },
};

export default [panelPlugin, viewsPlugin, highlightPlugin];
