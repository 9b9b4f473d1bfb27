// Sortable tables. A column is [title, the value of a row, how to draw that value if not as is].

const PAGE_ROWS = 30;
const collator = new Intl.Collator("en", { numeric: true });

class Table {
  constructor(title, rows, columns, { namesOf, caption, tally } = {}) {
    Object.assign(this, { all: rows, rows, namesOf, counted: tally, limit: PAGE_ROWS });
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
    this.more = el("button.more", { onclick: () => this.paint(this.limit * 10) });
    this.element = el(
      "section.card",
      { ariaLabel: title },
      el("header", el("h2", title), this.tally),
      el("div.scroller", el("table", el("thead", el("tr", this.heads)), this.body)),
      this.more,
      caption && el("p.caption.muted", caption),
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
    this.search(this.query, this.isFound);
  }

  search(query, isFound = (name) => name.toLowerCase().includes(query)) {
    Object.assign(this, { query, isFound });
    const matches = (row) => this.namesOf(row).some(isFound);
    this.rows = query && this.namesOf ? this.all.filter(matches) : this.all;
    this.paint(this.limit);
  }

  paint(limit) {
    this.limit = limit;
    const shown = this.rows.slice(0, limit);
    const cell = (row, { title, value, draw, numeric }) => {
      const element = el(numeric ? "td.number" : "td", value(row) != null && draw(value(row), row));
      element.dataset.title = title; // a narrow screen shows it in each cell
      return element;
    };
    fill(this.body, shown.map((row) => el("tr", this.columns.map((column) => cell(row, column)))));
    const all = this.counted ?? count(this.all.length);
    fill(this.tally, this.query && this.namesOf ? `${count(this.rows.length)} of ${all} match` : all);
    fill(this.more, `Show more (${count(this.rows.length - shown.length)} left)`);
    this.more.hidden = shown.length === this.rows.length;
  }
}

function drawTables(element, specs) {
  const tables = specs.filter(([, rows, , options]) => rows.length || options.caption).map((spec) => new Table(...spec));
  fill(element, tables.map((table) => table.element));
  return tables;
}

const monospace = (text) => el("div.mono", text);

// A table of view.py, whose cells are spelled already. One with names in it can be searched.
function viewTable({ title, rows, caption }, { linkTo, tally } = {}) {
  const draw = (cell) => {
    if (cell.names) return firstFew(cell.names, cell.in_tree ? (name) => el("div", linkTo(name)) : monospace);
    if (cell.tone !== undefined) return el(`span.tag.${cell.tone || "plain"}`, cell.text);
    return [cell.text ?? cell, cell.share && el("span.share.muted", cell.share)];
  };
  const words = (cell) => (cell == null || cell.value !== undefined ? [] : (cell.names ?? [cell.text ?? cell]));
  const columns = Object.keys(rows[0] ?? {}).map((key) => [
    key,
    (row) => row[key]?.value ?? words(row[key])[0],
    (_, row) => draw(row[key]),
  ]);
  const named = Object.values(rows[0] ?? {}).some((cell) => cell?.names);
  const namesOf = named && ((row) => Object.values(row).flatMap(words));
  return [title, rows, columns, { caption: Object.keys(caption).join(" "), namesOf, tally }];
}
