import type { JupyterFrontEnd } from "@jupyterlab/application";
import { AGENT_CELL, fillWithStarter, goToCell, insertCell, PROMPT_CELL } from "./cells";
import type { Feeds } from "./feed";

export const Commands = {
  showPanel: "rejelly-nb:show-panel",
  newNotebook: "rejelly-nb:new-notebook",
  insertAgent: "rejelly-nb:insert-agent",
  insertPrompt: "rejelly-nb:insert-prompt",
  goToLatest: "rejelly-nb:go-to-latest-run",
  stopAll: "rejelly-nb:stop-all",
};

export function addCommands(app: JupyterFrontEnd, feeds: Feeds, panelId: string): void {
  const { commands } = app;
  commands.addCommand(Commands.showPanel, {
    label: "Show Agent Runs and Spend",
    execute: () => app.shell.activateById(panelId),
  });
  commands.addCommand(Commands.newNotebook, {
    label: (args) => (args.isLauncher ? "Agent Notebook" : "New Agent Notebook"),
    caption: "Create a notebook with a first agent in it",
    execute: async ({ cwd }) => {
      const options = { kernelName: pythonKernel(app), ...(cwd === undefined ? {} : { cwd }) };
      const notebook = await commands.execute("notebook:create-new", options);
      await fillWithStarter(notebook);
      return notebook;
    },
  });
  for (const [id, magic, source] of [
    [Commands.insertAgent, "%%agent", AGENT_CELL],
    [Commands.insertPrompt, "%%prompt", PROMPT_CELL],
  ] as const) {
    commands.addCommand(id, {
      label: `Insert ${magic} Cell Below`,
      isEnabled: () => feeds.current !== null,
      execute: () => feeds.current && insertCell(feeds.current.reveal(), source),
    });
  }
  commands.addCommand(Commands.goToLatest, {
    label: "Go to the Latest Agent Run",
    isEnabled: () => !!feeds.current?.latest,
    execute: () => {
      const feed = feeds.current;
      return feed?.latest && goToCell(feed.reveal(), feed.latest);
    },
  });
  commands.addCommand(Commands.stopAll, {
    label: "Stop All Agent Runs",
    isEnabled: () => !!feeds.current?.canStop,
    execute: () => feeds.current?.stopAll(),
  });
}

/** The default kernel if it is a Python one, and else the first that is. */
function pythonKernel(app: JupyterFrontEnd): string {
  const specs = app.serviceManager.kernelspecs.specs;
  const names = specs ? [specs.default, ...Object.keys(specs.kernelspecs)] : [];
  return names.find((name) => specs?.kernelspecs[name]?.language === "python") ?? "";
}
