// The list of cases. All of its state is in the URL's fragment, so any view can be linked and Back returns to the last.

const ROWS_ON_PAGE = 25;
const FILTERS = ["design", ...TAG_FILTERS, "q"];
const byId = (id) => document.getElementById(id);

function stateOf(fragment) {
  const given = new URLSearchParams(fragment.startsWith("#cases?") ? fragment.slice("#cases?".length) : "");
  const state = Object.fromEntries([...FILTERS, "page"].map((name) => [name, given.get(name) ?? ""]));
  return { ...state, kind: state.kind || "mistake", case: given.get("case") };
}

// It keeps its question mark, since a browser would take the focus to a bare `#cases`.
function fragmentOf(state) {
  const isSet = ([name, value]) => (name === "case" ? value !== null : value && !(name === "kind" && value === "mistake"));
  return `#cases?${new URLSearchParams(Object.entries(state).filter(isSet))}`.replaceAll("%3A", ":");
}

class CaseList {
  constructor(cases) {
    this.cases = cases;
    this.form = byId("filters");
    this.rows = new Map();
    this.views = 0;
    this.listen();
  }

  listen() {
    const { form } = this;
    const unfiltered = { page: "", case: null };
    // Typing on in a search makes one step of the history, and not one for each letter.
    const search = () => this.go({ ...unfiltered, q: form.elements.q.value }, { replaces: Boolean(this.state.q && form.elements.q.value) });
    addEventListener("hashchange", () => {
      const arrives = location.hash !== this.ownFragment;
      if (arrives) this.ownFragment = null;
      this.show({ arrives });
    });
    addEventListener("beforeprint", () => this.rows.forEach((row) => row.fill()));
    document.addEventListener("click", ({ target }) => {
      if (target.closest("a")?.hash === location.hash) this.show({ arrives: true });
    });
    form.addEventListener("submit", (event) => event.preventDefault());
    form.addEventListener("input", ({ target }) => {
      clearTimeout(this.typing);
      if (target.name === "q") this.typing = setTimeout(search, 200);
      else this.go({ ...unfiltered, q: form.elements.q.value, [target.name]: target.value });
    });
    byId("cell").addEventListener("click", () => {
      form.elements.kind.focus();
      this.go({ ...unfiltered, expected: "", given: "" });
    });
    byId("rows").addEventListener("keydown", ({ key }) => key === "Escape" && this.close());
  }

  // A change that is made in the list itself, and so must not move the page or the focus.
  go(changes, { replaces = false } = {}) {
    const fragment = fragmentOf({ ...stateOf(location.hash), ...changes });
    if (fragment === location.hash) return;
    this.ownFragment = fragment;
    if (replaces) location.replace(fragment);
    else location.hash = fragment;
  }

  close() {
    this.rows.get(this.state.case)?.summary.focus();
    this.go({ case: null, page: this.page > 1 ? String(this.page) : "" });
  }

  async show({ arrives }) {
    const view = ++this.views;
    const isStale = () => view !== this.views;
    const before = this.state;
    const state = (this.state = stateOf(location.hash));
    const reveals = arrives && location.hash.startsWith("#cases");
    byId("rows").ariaBusy = "true";
    this.showFilters(arrives);
    try {
      const key = JSON.stringify(FILTERS.map((name) => state[name]));
      if (this.query?.key !== key) {
        if (reveals) byId("cases").scrollIntoView();
        const query = (this.query = { key });
        query.found = this.find(() => query !== this.query);
      } else if (!arrives) {
        this.open(); // A row opens at once, even while a long search goes on.
      }
      const found = await this.query.found;
      if (isStale()) return;
      await this.showPage(found, isStale);
      if (isStale()) return;
      const wasOpen = before && FILTERS.every((name) => before[name] === state[name]) ? before.case : null;
      this.open(reveals, wasOpen);
    } catch (error) {
      if (isStale()) return;
      await this.showRows([], isStale);
      byId("status").textContent = `The cases cannot be read: ${error.message}.`;
    }
    byId("rows").ariaBusy = "false";
  }

  showFilters(arrives) {
    const { cases, state, form } = this;
    const menus = {
      design: [["", "Any design"], ...cases.designs.map(({ key, name }) => [key, name])],
      kind: cases.kinds,
      route: [["", "Any route"], ...cases.routes.toSorted(([, a], [, b]) => a.localeCompare(b))],
    };
    for (const [name, options] of Object.entries(menus)) {
      const menu = form.elements[name];
      if (!menu.length) for (const [value, title] of options) menu.add(new Option(spelledOut(clip(title, 120)), value));
      menu.length = options.length;
      // A link from another report may name what this one lacks. The menu must not seem to say something else.
      if (!options.some(([value]) => value === state[name])) menu.add(new Option(spelledOut(state[name]), state[name]));
      menu.value = state[name];
    }
    if (arrives) form.elements.q.value = state.q;
    const cell = ["expected", "given"].filter((name) => state[name]).map((name) => `${name} ${state[name]}`);
    byId("cell").hidden = !cell.length;
    byId("cell").firstElementChild.textContent = spelledOut(cell.join(", "));
  }

  // A search opens every block that passes the other filters, so it shows its first rows as it goes.
  async find(isStale) {
    const { cases, state } = this;
    const passed = cases.filter(state);
    const pattern = phrasePattern(state.q);
    if (!pattern) return passed;
    const [designs, positions] = [cases.designNumbers(state), []];
    let [read, shownAt] = [0, performance.now()];
    for await (const records of cases.read(passed.positions)) {
      if (isStale()) break;
      for (const [position, record] of records) if (mentions(record, designs, pattern)) positions.push(position);
      read += records.length;
      if (performance.now() - shownAt > 300) {
        byId("status").textContent = `${plural(positions.length, "case")} so far, in ${count(read)} of ${count(passed.positions.length)} searched…`;
        byId("pages").hidden = true;
        await this.showRows(positions.slice(0, ROWS_ON_PAGE), isStale);
        this.open();
        await new Promise((resolve) => setTimeout(resolve));
        shownAt = performance.now();
      }
    }
    return { positions };
  }

  // The page that has the open case. One that the filters leave out is put at the top, so that its link still works.
  async showPage(found, isStale) {
    const { state } = this;
    const open = this.cases.ids.indexOf(state.case);
    const place = found.positions.indexOf(open);
    const pages = Math.max(1, Math.ceil(found.positions.length / ROWS_ON_PAGE));
    const asked = place < 0 ? parseInt(state.page) || 1 : Math.floor(place / ROWS_ON_PAGE) + 1;
    const page = (this.page = Math.min(Math.max(asked, 1), pages));
    const positions = found.positions.slice((page - 1) * ROWS_ON_PAGE, page * ROWS_ON_PAGE);
    await this.showRows(open >= 0 && place < 0 ? [open, ...positions] : positions, isStale);
    if (isStale()) return;
    const first = (page - 1) * ROWS_ON_PAGE;
    const status = [
      found.positions.length ? plural(found.positions.length, "case") : "No case matches",
      this.cases.repeats > 1 && found.runs ? `, in ${plural(found.runs, "run")}.` : ".",
      !found.positions.length && state.q && state.kind !== "any" && " The search is within the chosen kind.",
      pages > 1 && ` These are ${count(first + 1)} to ${count(first + positions.length)}.`,
      state.case !== null && open < 0 && ` There is no case ${state.case} in this report.`,
      open >= 0 && place < 0 && " The open case is outside these filters.",
    ];
    byId("status").textContent = spelledOut(status.filter(Boolean).join(""));
    this.showPager(page, pages);
  }

  showPager(page, pages) {
    const to = (number, title) => {
      if (number === page || number < 1 || number > pages) return element("span", title);
      return Object.assign(element("a", title), { href: fragmentOf({ ...this.state, case: null, page: String(number) }) });
    };
    const here = element("b", `Page ${count(page)} of ${count(pages)}`);
    byId("pages").replaceChildren(to(1, "First"), to(page - 1, "Previous"), here, to(page + 1, "Next"), to(pages, "Last"));
    byId("pages").hidden = pages === 1;
  }

  // Rows that are already there are left alone, so that opening a case keeps the focus.
  async showRows(positions, isStale) {
    const key = JSON.stringify([positions, this.state.q]);
    if (key === this.rowsKey) return;
    const records = await this.cases.records(positions);
    if (isStale()) return;
    this.rowsKey = key;
    this.rows = new Map(records.map(([position, record]) => [this.cases.ids[position], this.row(position, record)]));
    byId("rows").replaceChildren(...[...this.rows.values()].map((row) => row.details));
  }

  row(position, record) {
    const id = this.cases.ids[position];
    const view = new CaseView(record, this.cases.designs, phrasePattern(this.state.q));
    const summary = view.summary();
    const details = element("details.card.case", summary);
    const link = Object.assign(element("a.permalink", "Link to this case"), { href: fragmentOf({ case: id }) });
    summary.addEventListener("click", (event) => {
      event.preventDefault();
      if (details.open) this.close();
      else this.go({ case: id, page: "" });
    });
    return { details, summary, fill: () => details.childElementCount > 1 || details.append(view.body(), link) };
  }

  open(reveals = false, wasOpen = null) {
    const row = this.rows.get(this.state.case);
    const top = row?.summary.getBoundingClientRect().top;
    row?.fill();
    this.rows.forEach((each) => (each.details.open = each === row));
    // Closing the case above must not carry off the one that was just opened.
    if (row) scrollBy(0, row.summary.getBoundingClientRect().top - top);
    if (!reveals) return;
    const target = row ?? this.rows.get(wasOpen);
    (target?.summary ?? byId("status")).focus({ preventScroll: true });
    (target?.details ?? byId("cases")).scrollIntoView({ block: target && !row ? "nearest" : "start" });
  }
}

// The banner stays at the top, and its height depends on how its text wraps.
function keepFocusBelowBanner() {
  const banner = document.querySelector(".banner");
  const measure = () => document.documentElement.style.setProperty("--banner", `${banner.offsetHeight}px`);
  if (banner) new ResizeObserver(measure).observe(banner);
}

keepFocusBelowBanner();
unpack("index").then((index) => {
  byId("plain").remove();
  byId("list").hidden = false;
  document.documentElement.classList.add("scripted");
  return new CaseList(new Cases(index)).show({ arrives: true });
});
