/** Highlighting for our magics. JupyterLab would read all of a cell as plain Python. */

import { StreamLanguage, syntaxTree } from "@codemirror/language";
import {
  Compartment,
  EditorState,
  type Extension,
  Prec,
  type Range,
  type Text,
} from "@codemirror/state";
import { Decoration, type DecorationSet, EditorView, ViewPlugin } from "@codemirror/view";

const HEADER = /^\s*%%(agent|prompt|chat)(?=\s|$)/;
const COMMENT_OR_BLANK = /^\s*(#|$)/;
const HEADER_TOKENS = new RegExp(
  [
    /(?<magic>^\s*%%\w+)/,
    /(?<name>(?<=^\s*%%\w+\s+)\w+)/,
    /(?<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')/,
    /(?<comment>#.*)/,
    /(?<flag>(?<=\s)--[\w-]+)/,
    /(?<operator>->|=)/,
    /(?<number>(?<=[\s=])\$?\d+(?:\.\d+)?(?![\w:]))/,
    /(?<plain>(?:[\w.:/]|-(?!>))+|\S)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const LINE_MAGIC =
  /(?<=^\s*|=\s*)%(agent(_export)?|equip_(scope|resource)|model|budget|costs|trace|replay|cache|chat)\b/g;
const HOOK = /\b((equip|expect)_\w+|prompt_(agent|chat)|reborn|on_stream|call_tool)(?=\()/g;
const JINJA_WORD =
  /^(and|or|not|in|is|if|elif|else|for|set|raw|with|macro|filter|end\w+|true|false|none)\b/i;

/** The cell's magic, and the number of its line: comments may stand above it. */
function findHeader(doc: Text): { magic: string; line: number } | null {
  let line = 1;
  while (line < doc.lines && COMMENT_OR_BLANK.test(doc.line(line).text)) {
    line += 1;
  }
  const magic = HEADER.exec(doc.line(line).text)?.[1];
  return magic ? { magic, line } : null;
}

const isProse = (magic?: string) => magic === "prompt" || magic === "chat";

/** Prose, with Jinja tags in a prompt. The kernel has no Jinja comments, so `{#` is text too. */
const prompt = StreamLanguage.define<{ place: "above" | "message" | "text" | "tag" }>({
  name: "prompt",
  startState: () => ({ place: "above" }),
  token(stream, state) {
    if (state.place === "above") {
      const magic = HEADER.exec(stream.string)?.[1];
      if (magic) state.place = magic === "chat" ? "message" : "text";
      stream.skipToEnd();
      return state.place === "above" ? "comment" : null;
    }
    if (state.place === "message") {
      stream.skipToEnd();
      return null;
    }
    if (stream.match(state.place === "text" ? /^\{[{%]-?/ : /^-?[%}]\}/)) {
      state.place = state.place === "text" ? "tag" : "text";
      return "operator";
    }
    if (state.place === "tag") {
      if (stream.match(JINJA_WORD)) return "keyword";
      if (stream.match(/^("[^"]*"|'[^']*')/)) return "string";
      if (stream.match(/^\d+(\.\d+)?/)) return "number";
      if (stream.match(/^\w+/)) return "propertyName";
    }
    stream.next();
    return null;
  },
});

function mark(kind: string, offset: number, match: RegExpMatchArray): Range<Decoration> {
  const from = offset + (match.index ?? 0);
  return Decoration.mark({ class: `rjp-token-${kind}` }).range(from, from + match[0].length);
}

function* headerMarks(from: number, text: string): Iterable<Range<Decoration>> {
  yield Decoration.line({ class: "rjp-header" }).range(from);
  for (const match of text.matchAll(HEADER_TOKENS)) {
    const [kind] = Object.entries(match.groups ?? {}).find(([, found]) => found) ?? ["plain"];
    yield mark(kind, from, match);
  }
}

function* codeMarks(state: EditorState, from: number, text: string, inAgent: boolean) {
  const marks = [...text.matchAll(LINE_MAGIC)].map((match) => mark("magic", from, match));
  if (inAgent) {
    marks.push(...[...text.matchAll(HOOK)].map((match) => mark("hook", from, match)));
  }
  const inText = (at: number) => /String|Comment/.test(syntaxTree(state).resolve(at, 1).name);
  yield* marks.filter((found) => !inText(found.from));
}

function decorate({ state, viewport }: EditorView): DecorationSet {
  const { doc } = state;
  const header = findHeader(doc);
  const marks: Range<Decoration>[] = [];
  for (let n = doc.lineAt(viewport.from).number; n <= doc.lineAt(viewport.to).number; n++) {
    const { from, text } = doc.line(n);
    if (n === header?.line) {
      marks.push(...headerMarks(from, text));
    } else if (!isProse(header?.magic)) {
      marks.push(...codeMarks(state, from, text, header !== null));
    }
  }
  return Decoration.set(marks, true);
}

const marks = ViewPlugin.define(
  (view) => ({
    decorations: decorate(view),
    update(update) {
      const reparsed = syntaxTree(update.state) !== syntaxTree(update.startState);
      if (update.docChanged || update.viewportChanged || reparsed) {
        this.decorations = decorate(update.view);
      }
    },
  }),
  { decorations: (plugin) => plugin.decorations },
);

const mode = new Compartment();
const promptMode = [prompt, EditorView.lineWrapping];

/** JupyterLab sets each editor's language in a transaction, so this sees a saved cell too. */
const switchMode = EditorState.transactionExtender.of(({ newDoc, startState }) => {
  const wanted = isProse(findHeader(newDoc)?.magic);
  const active = mode.get(startState) === promptMode;
  return wanted === active ? null : { effects: mode.reconfigure(wanted ? promptMode : []) };
});

/** At the highest precedence our language wins, and our marks, being innermost, set the colour. */
export const highlighting: Extension = Prec.highest([mode.of([]), switchMode, marks]);
