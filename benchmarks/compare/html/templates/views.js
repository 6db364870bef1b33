// Builds a case's row and what it opens to. Users' text only ever becomes a text node.

const OUTCOMES = { correct: "right", wrong: "wrong", dropped: "left out" };
const FIELDS_IN_ROW = 3;
const LONG_VALUE = 160;
// As in renderer.py. With the `u` flag, the last range takes only surrogates that have no partner.
const UNSHOWABLE = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;
const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[[^[\]{}"]{0,60}\]|[{}[\],:]|[^\s{}[\],:"]+/g;

const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const spelledOut = (text) => text.replace(UNSHOWABLE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
const clip = (text, most) => (text.length > most ? `${text.slice(0, most).replace(/[\ud800-\udbff]$/, "")}…` : text);

// `tag` may name classes, as in "span.verdict.wrong". Children that are false, null or empty are skipped.
function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  if (classes.length) node.className = classes.join(" ");
  for (const child of children.flat(Infinity)) {
    if (child) node.append(typeof child === "string" ? spelledOut(child) : child);
  }
  return node;
}

// JSON is indented token by token, since parsing it would round numbers and reorder keys.
function readable(text) {
  if (text.length < 60 || !/^[[{]/.test(text)) return text;
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, 20))}`;
  const laidOut = (token) => {
    if (token === "{" || token === "[") return (depth++, token + newLine());
    if (token === "}" || token === "]") return (depth--, newLine() + token);
    if (token === ",") return token + newLine();
    return token === ":" ? ": " : token[0] === '"' ? `"${JSON.parse(token)}"` : token;
  };
  return text.match(JSON_TOKEN).map(laidOut).join("");
}

// The run that speaks for a design in a row: a wrong one if there is any, and then one that was left out.
const telling = (runs) => runs.find((run) => run.outcome === "wrong") ?? runs.find((run) => run.outcome === "dropped") ?? runs[0];

function verdict(runs) {
  const { outcome } = telling(runs);
  const scored = runs.filter((run) => run.outcome !== "dropped");
  const right = scored.filter((run) => run.outcome === "correct").length;
  const dropped = runs.length - scored.length;
  const tally = `right ${right} of ${scored.length}${dropped ? `, ${dropped} left out` : ""}`;
  return element(`span.verdict.${outcome}`, runs.length > 1 && scored.length ? tally : OUTCOMES[outcome]);
}

const designName = (design) => element(`bdi.name.${design.colour}`, clip(design.name, 120));

class CaseView {
  // What `pattern` matches is highlighted.
  constructor(record, designs, pattern) {
    Object.assign(this, { record, designs, pattern });
  }

  text(tag, text) {
    const parts = this.pattern ? text.split(this.pattern) : [text];
    const node = element(tag, parts.map((part, at) => (at % 2 ? element("mark", part) : part)));
    node.dir = "auto";
    return node;
  }

  summary() {
    const { record } = this;
    const paths = this.pathsInRow();
    const given = this.designs.map((design, number) => {
      const runs = record.trials[number];
      const { ending, fields } = telling(runs);
      const title = element("span.side", designName(design), " ", verdict(runs));
      return element("span", title, ending ? element("span.value", ending) : this.brief(fields, paths));
    });
    const expected = paths.length > 0 && element("span", element("small.side", "Expected"), this.brief(record.expected, paths));
    return element(
      "summary",
      element("b", this.text("bdi", clip(record.id, 120))),
      record.mustPass && [" ", element("span.verdict", "must pass")],
      this.text("span.preview", clip(record.text, 300)),
      element("span.given", expected, given),
    );
  }

  // Of many expected fields, a row has space for those that a design got wrong.
  pathsInRow() {
    const paths = this.record.expected.map(([path]) => path);
    const wrong = new Set(this.record.trials.flat().flatMap((run) => run.fields.filter((field) => field[2]).map(([path]) => path)));
    return paths.length > FIELDS_IN_ROW && wrong.size ? paths.filter((path) => wrong.has(path)) : paths;
  }

  brief(fields, paths) {
    const wanted = paths.length ? fields.slice(0, this.record.expected.length).filter(([path]) => paths.includes(path)) : fields;
    const lines = wanted.slice(0, FIELDS_IN_ROW).map(([path, text, isWrong]) => {
      const name = path !== "output" && [element("small", clip(path, 60)), " "];
      return element("span.value", name, this.text(isWrong ? "bdi.off" : "bdi", clip(text, 200)));
    });
    const more = wanted.length - lines.length;
    return element("span", lines, more > 0 && element("small", `and ${count(more)} more`));
  }

  body() {
    const { record } = this;
    const turn = ([role, text]) => element(`div.turn.${role}`, element("small", role), this.text("blockquote", text));
    const before = record.isHistory ? "The history, as it was recorded" : "Earlier messages, which each design answered";
    const designs = this.designs.map((design, number) => this.design(design, record.trials[number]));
    return element(
      "div.whole",
      record.before.length > 0 && [element("h4", before), record.before.map(turn)],
      element("h4", record.before.length ? "The last message" : "The message", record.group && ` · group ${record.group}`),
      this.text("blockquote.message", record.text),
      record.sent && [element("h4", "As it was sent to workflows"), this.text("blockquote.sent", record.sent)],
      record.replies.length > 0 && [element("h4", "Its replies to questions"), record.replies.map((text) => this.text("blockquote", text))],
      element("h4", "Expected"),
      record.expected.length ? this.fields(record.expected) : element("p.note", "Whatever the scorer accepts."),
      record.reference && [element("h4", "The judge's reference"), this.text("blockquote.reference", readable(record.reference))],
      element("div.cards.wide", designs),
    );
  }

  design(design, runs) {
    const repeat = (run, number) => {
      const details = element("details.run", element("summary", `Run ${number + 1} `, verdict([run])), this.run(run));
      details.open = run === telling(runs);
      return details;
    };
    const title = element("h3", designName(design), " ", verdict(runs));
    return element("div.design", title, runs.length > 1 ? runs.map(repeat) : this.run(runs[0]));
  }

  run(run) {
    return [
      element("small", run.about),
      run.fields.length > 0 && [element("h4", "Answer"), this.fields(run.fields)],
      run.judge && [element("h4", "The judge's reason"), this.text("blockquote.judged", run.judge)],
      run.ending && [element("h4", run.ending), run.reason && this.text("blockquote", run.reason)],
      run.events.length > 0 && [element("h4", "What happened"), element("ol.events", run.events.map((event) => this.event(event)))],
      run.timeline && [element("h4", "What happened, cut short by the version that saved it"), this.text("pre", run.timeline)],
    ];
  }

  // The expected fields come first in an output, so a wrong one has its expected value at the same place.
  fields(fields) {
    const rows = fields.map(([path, text, isWrong], at) =>
      element(
        `div${isWrong ? ".off" : ""}${text.length > LONG_VALUE ? ".long" : ""}`,
        element("dt", element("bdi", path), isWrong && [" ", element("b", "✗ wrong")]),
        element(
          "dd",
          this.text("div", readable(text)),
          isWrong && element("small", "expected ", element("bdi", clip(this.record.expected[at][1], 200))),
        ),
      ),
    );
    return element("dl.fields", rows);
  }

  event([kind, step, title, text, result, failed]) {
    const block = (value) => this.text(kind === "tool" || /^[[{]/.test(value) ? "pre" : "blockquote", readable(value));
    return element(
      `li.${kind}${failed ? ".failed" : ""}`,
      step && [element("bdi.stop", step), " "],
      kind === "tool" ? ["called ", this.text("b", title)] : this.text("span", title),
      text && block(text),
      result && [element("small", failed ? "It failed with" : "It gave"), block(result)],
    );
  }
}
