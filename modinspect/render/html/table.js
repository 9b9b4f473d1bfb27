// Sortable tables. A column is [title, the value of a row, how to draw that value if not as is].

const PAGE_ROWS = 30;
const collator = new Intl.Collator("en", { numeric: true });

class Table {
  constructor(title, rows, columns, namesOf) {
    Object.assign(this, { all: rows, rows, namesOf, limit: PAGE_ROWS });
    this.columns = columns
      .map(([title, value, draw = String]) => {
        const sample = rows.find((row) => value(row) != null);
        return sample && { title, value, draw, numeric: typeof value(sample) === "number" };
      })
      .filter(Boolean);
    this.heads = this.columns.map((column) =>
      el(column.numeric ? "th.number" : "th", el("button", { onclick: () => this.sort(column) }, column.title)),
    );
    [this.body, this.tally] = [el("tbody"), el("span.muted")];
    this.more = el("button.more", { onclick: () => this.paint(this.limit * 10) }, "Show more");
    this.element = el(
      "section.card",
      { ariaLabel: title },
      el("header", el("h2", title), this.tally),
      el("div.scroller", el("table", el("thead", el("tr", this.heads)), this.body)),
      this.more,
    );
    this.search("");
  }

  sort(column) {
    const head = this.heads[this.columns.indexOf(column)];
    const descending = head.ariaSort ? head.ariaSort === "ascending" : column.numeric;
    for (const each of this.heads) each.ariaSort = null;
    head.ariaSort = descending ? "descending" : "ascending";
    const compare = column.numeric ? (a, b) => a - b : collator.compare;
    this.all = this.all.toSorted((first, second) => {
      const [a, b] = [column.value(first), column.value(second)];
      if (a == null || b == null) return (a == null) - (b == null);
      return descending ? compare(b, a) : compare(a, b);
    });
    this.search(this.query);
  }

  search(query) {
    this.query = query;
    const matches = (row) => this.namesOf(row).some((name) => name.toLowerCase().includes(query));
    this.rows = query && this.namesOf ? this.all.filter(matches) : this.all;
    this.paint(this.limit);
  }

  paint(limit) {
    this.limit = limit;
    const shown = this.rows.slice(0, limit);
    const cell = (row, { value, draw, numeric }) =>
      el(numeric ? "td.number" : "td", value(row) != null && draw(value(row), row));
    fill(this.body, shown.map((row) => el("tr", this.columns.map((column) => cell(row, column)))));
    const all = count(this.all.length);
    fill(this.tally, shown.length < this.all.length ? `${count(shown.length)} of ${all}` : all);
    this.more.hidden = shown.length === this.rows.length;
  }
}

const figure = (value) => String(Number(value.toPrecision(4)));

function changeTables({ changes, unchanged }) {
  const names = (_, change) => firstFew(change.names, (name) => el("div.mono", name || "(root)"));
  const columns = [
    ["Kind", (change) => change.kind, (kind) => el("span.tag", kind)],
    ["Names", (change) => change.names[0], names],
    ["Change", (change) => (change.movement ? null : change.message)],
    ["Elements moved", (change) => change.movement?.changed, count],
    ["Largest step", (change) => change.movement?.max_abs, figure],
    ["Relative", (change) => change.movement?.relative, figure],
  ];
  return [
    ["Changes", changes.filter((change) => !change.movement), columns],
    ["Values that moved", changes.filter((change) => change.movement), columns.slice(1)],
    ["Values that did not move", unchanged ?? [], [["Tensor", (name) => name]]],
  ];
}

function modelTables(explorer) {
  const { model } = explorer;
  const linkTo = (name) => explorer.linkTo(name);
  const yesNo = (answer) => (answer ? "yes" : "no");
  const stats = (draw) => (key) => [key, (tensor) => tensor.stats?.[key], draw];
  const names = (name) => [name];
  const { cost, ranks } = model;
  const step = cost && {
    Weights: cost.weights,
    Gradients: cost.gradients,
    "Adam state": cost.adam_state,
    "Saved activations": cost.activations,
    [cost.activations == null ? "At least" : "Total"]:
      cost.weights + cost.gradients + cost.adam_state + (cost.activations ?? 0),
  };
  const bytesOf = (title) => [[title, ([name]) => name], ["Bytes", ([, bytes]) => bytes, size]];
  const tensorColumns = [
    ["Name", (t) => t.name, (name, t) => [linkTo(name), t.aliases.map((a) => el("div.muted", "= ", linkTo(a)))]],
    ["Kind", (t) => t.kind],
    ["Shape", (t) => shape(t.shape)],
    ["Dtype", (t) => t.dtype],
    ["Layout", (t) => [t.layout, t.shared_memory && "shared memory"].filter(Boolean).join(", ") || null],
    ["Placement", (t) => t.placement?.placements.join(", ")],
    ["Trainable", (t) => t.trainable, yesNo],
    ["Gradient", (t) => t.has_grad, yesNo],
    ["Count", (t) => t.numel, count],
    ["Bytes", (t) => t.bytes, size],
    ...["min", "max", "mean", "std"].map(stats(figure)),
    ...["zeros", "nan", "inf"].map(stats(count)),
  ];
  const groupColumns = [
    ["Names", (g) => g.names[0], (_, g) => firstFew(g.names, (name) => el("div", linkTo(name)))],
    ["Relation", (g) => g.relation],
    ["Saves", (g) => g.saved, count],
    ["Bytes", (g) => g.saved_bytes, size],
  ];
  const sectionColumns = [
    ["Key", (s) => s.key, (key) => [key, key === model.section && el("span.tag", "shown here")]],
    ["Value", (s) => s.value],
    ["Tensors", (s) => s.tensors, count],
    ["Count", (s) => s.numel, count],
    ["Bytes", (s) => s.bytes, size],
  ];
  const dtypeColumns = [
    ["Dtype", (d) => d.name],
    ["Unique", (d) => d.totals.unique, count],
    ["Buffers", (d) => d.totals.buffers, count],
    ["Bytes", (d) => d.totals.bytes, size],
  ];
  return [
    ["Shared tensors", model.shared, groupColumns, (g) => g.names],
    ["Unique tensors", model.tensors, tensorColumns, (t) => [t.name, ...t.aliases]],
    ["Never ran", model.uncalled, [["Module", (name) => name, linkTo]], names],
    ["Stored, but not used by the model", model.unused ?? [], [["Tensor", (name) => name]], names],
    ["Sections", model.sections, sectionColumns],
    ["By dtype", model.dtypes.length > 1 ? model.dtypes : [], dtypeColumns],
    ["Memory of a training step", Object.entries(step ?? {}), bytesOf("Part")],
    ["Tensors on each rank", [...(ranks?.rank_bytes ?? []).entries()], bytesOf("Rank")],
    ["Traffic of a step", Object.entries(ranks?.traffic ?? {}), bytesOf("Collective")],
  ];
}

function drawTables(element, specs) {
  const tables = specs.filter(([, rows]) => rows.length).map((spec) => new Table(...spec));
  fill(element, tables.map((table) => table.element));
  return tables;
}
