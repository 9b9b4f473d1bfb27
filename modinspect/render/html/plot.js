// Positive numbers against depth, on a logarithmic scale. A zero lies on a strip below the scale,
// and a value that is null on a strip above it. A few paths draw any number of points.

const PLOT = { height: 190, left: 66, right: 14, top: 14, bottom: 14, strip: 20 };
const MOST_TICKS = 5;

function svg(tag, attributes, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text) element.textContent = text;
  return element;
}

class Plot {
  // A point has a `name` and a `value`, and may be `marked`. `words` name the two strips.
  constructor(title, points, words) {
    Object.assign(this, { points, words, isLit: () => false });
    this.canvas = svg("svg", { height: PLOT.height, role: "img", "aria-label": title });
    this.readout = el("span.readout.muted");
    this.element = el("figure.plot.card", el("header", el("h2", title), this.readout), this.canvas);
    this.canvas.onpointermove = (event) => this.hover(this.nearest(event));
    this.canvas.onpointerleave = () => this.hover(null);
    this.canvas.onclick = (event) => this.onpick(this.nearest(event));
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  // Join some of the points by a line of their own.
  light(caption, isLit) {
    Object.assign(this, { caption, isLit });
    this.draw();
    this.hover(this.hovered);
  }

  draw() {
    const { points, words } = this;
    const width = this.canvas.clientWidth;
    if (!width) return;
    const logs = points.filter(({ value }) => value).map(({ value }) => Math.log10(value));
    const least = Math.floor(logs.reduce((a, b) => Math.min(a, b), logs[0] ?? 0));
    const most = Math.max(Math.ceil(logs.reduce((a, b) => Math.max(a, b), least)), least + 1);
    const has = (value) => points.some((point) => point.value === value);
    const [above, below] = [PLOT.top, PLOT.height - PLOT.bottom];
    const [top, bottom] = [above + has(null) * PLOT.strip, below - has(0) * PLOT.strip];
    const height = (log) => bottom - ((log - least) / (most - least)) * (bottom - top);
    const step = (width - PLOT.left - PLOT.right) / points.length;
    points.forEach((point, i) => {
      point.x = PLOT.left + (i + 0.5) * step;
      point.y = point.value ? height(Math.log10(point.value)) : point.value === 0 ? below : above;
    });

    const rule = (y, label) => [
      svg("line", { x1: PLOT.left, x2: width - PLOT.right, y1: y, y2: y }),
      svg("text", { x: PLOT.left - 6, y: y + 4 }, label),
    ];
    const rules = [has(null) ? rule(above, words.none) : [], has(0) ? rule(below, words.zero) : []];
    for (let log = least; log <= most; log += Math.ceil((most - least) / MOST_TICKS)) {
      rules.push(rule(height(log), Math.abs(log) > 3 ? `1e${log}` : figure(10 ** log)));
    }
    const at = ({ x, y }) => `${x.toFixed(1)} ${y.toFixed(1)}`;
    const line = (name, some) => svg("path", { class: name, d: some.length ? `M${some.map(at).join("L")}` : "" });
    const dots = (name, some) => svg("path", { class: `dots ${name}`, d: some.map((p) => `M${at(p)}h0.01`).join("") });
    const lit = points.filter(this.isLit);
    const alarming = ({ value, marked }) => marked || value === null || (value === 0 && words.alarm);
    this.cursor = svg("circle", { r: 6, visibility: "hidden" });
    this.canvas.replaceChildren(
      ...rules.flat(),
      line("course", points),
      dots("ordinary", points.filter((point) => !alarming(point))),
      line("course lit", lit),
      dots("lit", lit),
      dots("alarming", points.filter(alarming)),
      this.cursor,
    );
  }

  nearest(event) {
    const { left, top } = this.canvas.getBoundingClientRect();
    const distance = ({ x, y }) => Math.hypot(x - event.clientX + left, y - event.clientY + top);
    return this.points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  }

  hover(point) {
    this.hovered = point;
    const { zero, none } = this.words;
    const value = point && (point.value ? figure(point.value) : point.value === 0 ? zero : none);
    fill(this.readout, point ? `${value} · ${point.name}` : this.caption && el("span.lit", this.caption));
    this.cursor?.setAttribute("visibility", point ? "visible" : "hidden");
    if (point) for (const axis of "xy") this.cursor?.setAttribute(`c${axis}`, point[axis]);
  }
}

// The size of each call's output, and of the gradient that reached it, as the calls end.
function depthPlots(explorer) {
  const calls = [];
  for (const pending = [...explorer.forward.top.children]; pending.length; ) {
    const node = pending.pop();
    if (node.item.stats && !node.item.recompute) calls.push(node.item);
    for (const child of node.children) pending.push(child);
  }
  calls.reverse();
  const titles = { output: "Activations by depth (RMS)", gradient: "Gradients by depth (RMS)" };
  return Object.entries(titles).flatMap(([side, title]) => {
    const points = calls
      .filter((call) => call.stats[side])
      .map((call) => {
        const { mean, std, nan, inf } = call.stats[side];
        return { call, name: explorer.fullName(call), value: nan || inf ? null : Math.hypot(mean, std) };
      });
    if (!points.length) return [];
    const plot = new Plot(title, points, { zero: "dead", none: "NaN, inf", alarm: true });
    plot.onpick = ({ call }) => explorer.select(explorer.forward.byId.get(call.id));
    return [plot];
  });
}

const pattern = (fqn) => fqn.replace(/(?<![^.])\d+(?![^.])/, "*");

// Follow the selected call through every block. For the root, follow the blocks themselves.
function lightLike(plots, explorer) {
  const { selected, forward } = explorer;
  if (!plots.length) return;
  const node = selected?.depth ? selected : forward.nodes.find((each) => each.run);
  const chosen = node && pattern(node.item.fqn);
  for (const plot of plots) plot.light(chosen && explorer.fullName({ fqn: chosen }), ({ call }) => pattern(call.fqn) === chosen);
}
