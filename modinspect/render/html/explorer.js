// One model's state (tree, metric, selection, lit owners), and the views that follow it.

class Explorer {
  constructor(article, data) {
    Object.assign(this, { article, data, model: data.model, lit: new Set(), lastCalls: new Map(), query: "" });
    this.root = data.root || "(all)";
    this.index();
    this.forward = new Forest("Forward", this.model.calls, data.forward);
    this.modules = new Forest("Modules", data.places, data.modules);
    this.backward = new Forest("Backward", this.model.calls, data.backward);
    const forests = [this.forward, this.backward, this.modules].filter((forest) => forest.nodes.length);
    const metrics = (this.metrics = metricsOf(this));

    const find = (selector) => article.querySelector(selector);
    article.style.setProperty("--most-rows", Math.max(...forests.map(({ nodes }) => nodes.length)));
    this.tree = new TreeView(find(".tree"), this);
    this.chart = metrics.length ? new Chart(find(".chart"), this) : find(".chart").remove();
    this.details = find(".details");
    this.notice = find(".notice");
    this.searchBox = find("input");
    const fromView = (view) => viewTable(view, { linkTo: (name) => this.linkTo(name) });
    const tables = [...data.summaries.map(fromView), tensorTable(this), ...data.lists.map(fromView)];
    this.tables = drawTables(find(".tables"), tables);
    drawTables(find(".sections"), [fromView(data.sections)]);
    this.plots = depthPlots(this);
    fill(find(".plots"), this.plots.map((plot) => plot.element));
    this.markForest = choices(find(".trees"), forests, (forest) => this.switchTo(forest));
    this.searchBox.oninput = () => this.type(this.searchBox.value);
    this.searchBox.addEventListener("keydown", ({ key }) => key === "Enter" && this.nextMatch());
    find(".expand").onclick = () => this.openAll(true);
    find(".collapse").onclick = () => this.openAll(false);

    this.show(forests[0]);
    if (this.chart) {
      this.markMetric = choices(find(".metrics"), metrics, (metric) => this.measure(metric));
      this.measure(metrics[0]);
    }
    const failed = this.forward.nodes.findLast((node) => node.item.error);
    this.select(failed ?? this.forest.nodes[0]);
  }

  index() {
    const { modules, tensors, shared, subtrees, findings, uncalled } = this.model;
    const named = tensors.flatMap((t) => [t.name, ...t.aliases].map((name) => ({ name, tensor: t })));
    this.moduleInfo = new Map(modules.flatMap((m) => [m.fqn, ...(m.aliases ?? [])].map((n) => [n, m])));
    this.subtrees = new Map(subtrees.map(({ name, totals }) => [name, totals]));
    this.tensorNames = new Set(named.map(({ name }) => name));
    this.held = groupBy(named, ({ name }) => [owner(name)]);
    this.groups = groupBy(shared, (group) => group.names);
    this.findings = groupBy(findings, (f) => new Set(f.subjects.map((name) => this.placeOf(name))));
    this.uncalled = new Set(uncalled);
  }

  fullName({ fqn }) {
    return [this.data.root, fqn].filter(Boolean).join(".") || this.root;
  }

  placeOf(name) {
    return this.tensorNames.has(name) ? owner(name) : name;
  }

  findingsOn(item) {
    return this.findings.get(item.fqn) ?? [];
  }

  // A call answers too for the tensors of children that it reads and never calls.
  tensorsOf(item) {
    const pending = [...(this.modules.byFqn.get(item.fqn) ?? [])];
    for (const node of item.inputs ? pending : []) {
      for (const child of node.children) {
        if (!this.forward.byFqn.has(child.item.fqn)) pending.push(child);
      }
    }
    return pending.flatMap((node) => this.held.get(node.item.fqn) ?? []);
  }

  tags(item) {
    const shares = this.held.get(item.fqn)?.some(({ name }) => this.groups.has(name));
    return [
      item.error && el("span.tag.error", "failed"),
      item.recompute && el("span.tag.warning", "recomputed"),
      item.inferred && el("span.tag.warning", "inferred"),
      this.lacksBackward(item) && el("span.tag", "no backward"),
      ["output", "gradient"].map((side) => alarm(side, item.stats?.[side])),
      this.tensorsOf(item).map(({ tensor }) => notFinite(tensor)).find(Boolean),
      this.uncalled.has(item.fqn) && el("span.tag", "never ran"),
      shares && el("span.tag.shared", "shared"),
      this.findingsOn(item).map((finding) => el(`span.tag.${finding.severity}`, finding.rule)),
    ];
  }

  lacksBackward(item) {
    return this.backward.nodes.length > 0 && isCall(item) && !item.recompute && !this.backward.byId.has(item.id);
  }

  callsOf(fqn) {
    return (this.forward.byFqn.get(fqn) ?? []).toSorted((a, b) => a.id - b.id);
  }

  // The same thing in another tree, if it is there. A module stands for its call last selected.
  counterpart({ item }, forest) {
    if (forest === this.modules) return forest.byFqn.get(item.fqn)?.[0];
    if (isCall(item)) return forest.byId.get(item.id);
    return forest.byId.get((this.lastCalls.get(item.fqn) ?? this.callsOf(item.fqn)[0])?.id);
  }

  show(forest) {
    if (forest === this.forest) return;
    this.forest = forest;
    this.markForest(forest);
    this.search(this.query);
  }

  switchTo(forest) {
    this.show(forest);
    if (this.group && !this.query) return this.light(this.group);
    const same = this.selected && this.counterpart(this.selected, forest);
    // To select what the search has not found would end the search.
    if (this.query && !same?.inSearch) {
      this.found = this.tree.rows.find((node) => node.match);
      return fill(this.notice);
    }
    if (same) return this.select(same);
    // The selection stays, and is not replaced by another call of the module.
    const { item } = this.selected;
    const ran = isCall(item) || this.forward.byFqn.has(item.fqn);
    const why = forest === this.modules ? "is not registered" : ran ? "has no backward" : "was not called";
    const which = isCall(item) && this.callsOf(item.fqn).length > 1 ? "This call of " : "";
    fill(this.notice, `${which}${this.fullName(item)} ${why}.`);
  }

  measure(metric) {
    this.metric = metric;
    this.markMetric(metric);
    this.chart.show(metric);
    this.tree.paint();
  }

  openAll(open) {
    this.forest.openAll(open);
    this.tree.refresh();
  }

  search(typed) {
    const query = (this.query = typed.trim().toLowerCase());
    const has = (text) => text.toLowerCase().includes(query);
    // Every name begins with the root's class, which is no reason for all of them to match.
    const withRoot = query.startsWith(`${this.root.toLowerCase()}.`);
    const hasName = (fqn) => has(withRoot ? this.fullName({ fqn }) : fqn);
    this.matches = this.forest.search(
      query,
      (item) =>
        hasName(item.fqn) ||
        has(item.type) ||
        Boolean(this.held.get(item.fqn)?.some(({ name }) => hasName(name))),
    );
    fill(this.article.querySelector("output"), query && `${count(this.matches.length)} found`);
    // A tensor is found by its own name, or by the class of any module that holds it.
    const isOfType = (name) => has(this.moduleInfo.get(name)?.type ?? "") || (name && isOfType(owner(name)));
    for (const table of this.tables) table.search(query, (name) => hasName(name) || isOfType(name));
    this.tree.element.scrollTop = 0;
    this.tree.refresh();
  }

  // When the search is cleared, what it found stays in sight.
  type(text) {
    this.search(text);
    const kept = [this.found, this.selected].find((node) => node?.match && node.forest === this.forest);
    if (this.query) this.found = kept ?? this.tree.rows.find((node) => node.match) ?? this.found;
    else if (this.found ?? this.selected) this.select(this.found ?? this.selected);
  }

  nextMatch() {
    const found = this.tree.rows.filter((node) => node.match);
    if (found.length) this.select(found[(found.indexOf(this.selected) + 1) % found.length]);
  }

  clearSearch() {
    if (this.query) this.search((this.searchBox.value = ""));
  }

  // The node's own tree is shown only if the tree in view has no such node.
  select(node) {
    if (isCall(node.item)) this.lastCalls.set(node.item.fqn, node);
    const here = this.counterpart(node, this.forest);
    if (!here) this.show(node.forest);
    this.selected = here ?? node;
    if (isCall(this.selected.item)) this.lastCalls.set(node.item.fqn, this.selected);
    if (!this.selected.inSearch) this.clearSearch();
    this.focus([this.selected], null, describeItem(this, this.selected.item));
  }

  // Light up every owner of a shared tensor, in the Modules tree if some of them never ran.
  light(group) {
    this.clearSearch();
    const places = group.names.map(owner);
    const fqns = places.map((place) => this.moduleInfo.get(place)?.fqn ?? place);
    if (!fqns.every((fqn) => this.forest.byFqn.has(fqn))) this.show(this.modules);
    const owners = [...new Set([...places, ...fqns])].flatMap((fqn) => this.forest.byFqn.get(fqn) ?? []);
    this.selected = null;
    this.focus(owners, group, describeGroup(this, group));
  }

  focus(nodes, group, details) {
    Object.assign(this, { group, found: null });
    fill(this.notice);
    this.lit = new Set(group && nodes.map((node) => node.item.fqn));
    for (const node of nodes) this.forest.reveal(node);
    this.tree.refresh();
    for (const node of [nodes.at(-1), nodes[0]]) this.tree.scrollTo(node);
    this.chart?.mark();
    lightLike(this.plots, this);
    fill(this.details, details).scrollTop = 0;
  }

  // Go to the place of a tensor or module: among the calls if it ran, else among the modules.
  goTo(name) {
    const place = this.placeOf(name);
    const forest = [this.forest, this.forward].find((each) => each.byFqn.has(place)) ?? this.modules;
    this.show(forest);
    this.select(forest.nearest(place)[0]);
    this.comeIntoView();
  }

  linkTo(name) {
    return link(name || this.root, () => {
      const group = this.groups.get(name)?.[0];
      if (!group) return this.goTo(name);
      this.light(group);
      this.comeIntoView();
    });
  }

  comeIntoView() {
    this.article.querySelector(".explorer").scrollIntoView({ block: "nearest" });
    this.tree.element.focus({ preventScroll: true });
  }
}

const notFinite = ({ stats, kind }) =>
  (stats?.nan || (stats?.inf && kind !== "buffer")) && el("span.tag.error", `${stats.nan ? "NaN" : "inf"} values`);

function alarm(side, stats) {
  const trouble = stats?.nan ? "NaN" : stats?.inf ? "inf" : stats?.min === 0 && stats.max === 0 && "dead";
  return trouble && el("span.tag.error", `${trouble} ${side}`);
}
