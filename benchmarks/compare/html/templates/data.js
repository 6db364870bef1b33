// Reads the cases that the page carries, and finds those that pass the filters.

const TAG_FILTERS = ["kind", "route", "expected", "given"];

async function unpack(id) {
  // A large file is still being parsed when the list is first used. An element is whole once another follows it.
  while (!document.getElementById(id)?.nextElementSibling) {
    if (document.readyState !== "loading") throw new Error("the file is cut short");
    await new Promise((resolve) => setTimeout(resolve, 25));
  }
  const binary = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

// A case is known by its position in the index. Blocks are not kept, so memory does not grow with reading.
class Cases {
  constructor(index) {
    Object.assign(this, index);
    this.tagNumbers = new Map(index.tags.map(([name, value], number) => [`${name}=${value}`, number]));
  }

  designNumbers(filters) {
    return [...this.designs.keys()].filter((number) => !filters.design || this.designs[number].key === filters.design);
  }

  // One trial must pass all the filters. `runs` counts those that do.
  filter(filters) {
    const wanted = TAG_FILTERS.filter((name) => filters[name]).map((name) => this.tagNumbers.get(`${name}=${filters[name]}`));
    const passes = this.sets.map((tags) => wanted.every((tag) => tags.includes(tag)));
    const designs = this.designNumbers(filters);
    const positions = [];
    let runs = 0;
    for (let position = 0; position < this.ids.length; position++) {
      const before = runs;
      for (const design of designs) {
        const first = (position * this.designs.length + design) * this.repeats;
        for (let repeat = 0; repeat < this.repeats; repeat++) runs += passes[this.trials[first + repeat]];
      }
      if (runs > before) positions.push(position);
    }
    return { positions, runs };
  }

  // Gives a block's worth of [position, record] at a time.
  async *read(positions) {
    const size = this.casesInBlock;
    for (let at = 0; at < positions.length; ) {
      const number = Math.floor(positions[at] / size);
      const block = await unpack(`block-${number}`);
      const found = [];
      for (; Math.floor(positions[at] / size) === number; at++) found.push([positions[at], block[positions[at] % size]]);
      yield found;
    }
  }

  async records(positions) {
    const all = [];
    for await (const found of this.read(positions)) all.push(...found);
    return all;
  }
}

// A search is for a phrase, in any letter case and however its words are spaced.
function phrasePattern(phrase) {
  const words = phrase.trim().split(/\s+/).map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return words[0] ? new RegExp(`(${words.join("\\s+")})`, "i") : null;
}

function mentions(record, designs, pattern) {
  // JSON is shown indented and with its escapes read, and people search for what they see. Laying it out is slow.
  const mayReadOtherwise = (text) => text.includes("\\") || pattern.source.includes('"');
  const has = (text) => Boolean(text) && (pattern.test(text) || (mayReadOtherwise(text) && pattern.test(readable(text))));
  const inPairs = (pairs) => pairs.some(([, text]) => has(text));
  const inEvent = ([kind, , title, text, result]) => (kind !== "model" && has(title)) || has(text) || has(result);
  const inTrial = (trial) =>
    inPairs(trial.fields) || [trial.reason, trial.judge, trial.timeline].some(has) || trial.events.some(inEvent);
  return (
    [record.id, record.group, record.text, record.sent, record.reference, ...record.replies].some(has) ||
    inPairs(record.before) ||
    inPairs(record.expected) ||
    designs.some((design) => record.trials[design].some(inTrial))
  );
}
