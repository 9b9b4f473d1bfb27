// A tree of calls or modules, and which of its nodes are open, folded or found. No recursion: a
// trace can be thousands of calls deep.

const FIRST_ROWS = 36;

class Forest {
  // `runs` maps an item's index to its children, in runs of identical ones; -1 holds the roots.
  constructor(title, items, runs) {
    this.title = title;
    this.top = { id: -1, item: { fqn: "", type: "" }, depth: -1, open: true, children: [] };
    this.nodes = []; // parents before children
    this.byId = new Map();
    const queue = [this.top];
    for (const parent of queue) {
      for (const { ids, period } of runs[parent.id] ?? []) {
        const run = ids.length > 1 ? { nodes: [], period, folded: true } : null;
        for (const [i, id] of ids.entries()) {
          const node = { id, item: items[id], forest: this, parent, run, depth: parent.depth + 1, children: [] };
          Object.assign(node, { isRepeat: i >= period, index: parent.children.length });
          for (const list of [parent.children, queue, this.nodes, run?.nodes]) list?.push(node);
          this.byId.set(id, node);
        }
      }
    }
    this.byFqn = groupBy(this.nodes, (node) => [node.item.fqn]);
    this.openFirstLevels();
  }

  openFirstLevels() {
    let level = [this.top];
    for (let rows = 0; level.length; ) {
      const next = level.flatMap((node) => this.shown(node));
      rows += next.length;
      if (rows > FIRST_ROWS && level[0].depth > 0) break;
      for (const node of level) node.open = true;
      level = next;
    }
  }

  isFolded(node) {
    return Boolean(node.run?.folded) && !this.query;
  }

  shown(parent) {
    return parent.children.filter((node) =>
      this.query ? node.inSearch : !(node.isRepeat && this.isFolded(node)),
    );
  }

  rows() {
    const rows = [];
    for (const pending = [this.top]; pending.length; ) {
      const node = pending.pop();
      if (node !== this.top) rows.push(node);
      if (node.open) for (const child of this.shown(node).reverse()) pending.push(child);
    }
    return rows;
  }

  // The nodes that a row stands for: itself, and its like in every fold at or above it.
  like(node) {
    const path = [];
    for (let at = node; at !== this.top; at = at.parent) path.push(at);
    const start = path.findLastIndex((at) => this.isFolded(at));
    if (start < 0) return [node];
    let found = [path[start].parent];
    for (const at of path.slice(0, start + 1).reverse()) {
      const { period, nodes } = at.run ?? {};
      const turn = nodes?.indexOf(at) % period;
      const lane = this.isFolded(at) ? nodes.filter((_, i) => i % period === turn) : [at];
      found = found.flatMap((parent) => lane.map((each) => this.twin(each, parent)));
    }
    return found;
  }

  // What stands under `parent` as `node` stands under its own. Like modules may differ in order.
  twin(node, parent) {
    if (parent === node.parent) return node;
    if (isCall(node.item)) return parent.children[node.index];
    return this.byFqn.get(parent.item.fqn + node.item.fqn.slice(node.parent.item.fqn.length))[0];
  }

  reveal(node) {
    for (; node !== this.top; node = node.parent) {
      node.parent.open = true;
      if (node.isRepeat) node.run.folded = false;
    }
  }

  openAll(open) {
    for (const node of this.nodes) {
      node.open = open || node.depth === 0;
      if (node.run) node.run.folded = !open;
    }
  }

  // Keep the matches, what is above them (opened) and what is below. Returns the matches.
  search(query, matches) {
    for (const node of this.nodes) {
      if (this.query) node.open = node.wasOpen;
      node.wasOpen = node.open;
      node.match = Boolean(query) && matches(node.item);
      node.inSearch = node.underMatch = node.match || node.parent.underMatch;
      node.aboveMatch = false;
    }
    for (const node of this.nodes.toReversed()) {
      if (node.match || node.aboveMatch) {
        node.parent.aboveMatch = node.parent.inSearch = node.parent.open = true;
      }
    }
    this.query = query;
    return this.nodes.filter((node) => node.match);
  }

  // The nodes with this name, or else with the longest dotted prefix of it.
  nearest(name) {
    while (name && !this.byFqn.has(name)) name = owner(name);
    return this.byFqn.get(name) ?? [];
  }
}

// A node's name without the part that its parent's has given, though `layers.3` beats `3`.
function shortName(node, root) {
  const [fqn, above] = [node.item.fqn, node.parent?.item.fqn];
  if (!above || !fqn.startsWith(above + ".")) return fqn || root;
  const rest = fqn.slice(above.length + 1);
  return /^\d+$/.test(rest) ? fqn.slice(above.lastIndexOf(".") + 1) : rest;
}
