/** Finding cells and making them. Nothing here runs one. */

import { Notification } from "@jupyterlab/apputils";
import { NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import type { Run } from "./protocol";

export const AGENT_CELL = `%%agent summarise(text: str) -> str
equip_system("Summarise the text in one sentence.")
equip_instruction(text)
return await prompt_agent(str)`;

export const PROMPT_CELL = `%%prompt translate(text, language="French")
Translate this into {{ language }}: {{ text }}`;

const STARTER_CELLS = [
  `%load_ext rejelly_nb
from typing import Literal

Mood = Literal["positive", "negative"]

# A small model that runs here, free. Or: openai:gpt-6-luna, ollama:qwen3
%model local
%budget 1`,
  `%%agent mood(review: str) -> Mood
equip_system("Classify the review as positive or negative.")
equip_instruction(review)
return await prompt_agent(Mood)`,
  `%agent mood("Great value, and it arrived a day early.")`,
];

/** Fill a new, empty notebook with a first agent. */
export async function fillWithStarter(notebook: NotebookPanel): Promise<void> {
  await notebook.context.ready;
  const model = notebook.context.model.sharedModel;
  STARTER_CELLS.forEach((source, index) => {
    (model.cells[index] ?? model.addCell({ cell_type: "code" })).setSource(source);
  });
}

export function insertCell(notebook: NotebookPanel, source: string): void {
  NotebookActions.insertBelow(notebook.content);
  NotebookActions.changeCellType(notebook.content, "code");
  notebook.content.activeCell?.model.sharedModel.setSource(source);
  notebook.content.mode = "edit";
}

export async function goToCell(notebook: NotebookPanel, run: Run): Promise<void> {
  const content = notebook.content;
  const index = content.widgets.findIndex((cell) => cell.model.id === run.cellId);
  if (index < 0) {
    Notification.info("The cell that started this run is not in this notebook.", {
      autoClose: 4000,
    });
    return;
  }
  content.deselectAll();
  content.activeCellIndex = index;
  await content.scrollToItem(index, "start");
}
