// The icicle chart: each box is as wide as its share, and lies under what holds it.

const LEVEL_HEIGHT = 25;
const MOST_LEVELS = 8;
const LEAST_WIDTH = 0.0015;
const LETTER_WIDTH = 6.6;
const COLOURS = 6;

class Chart {
  constructor(element, explorer) {
    Object.assign(this, { element, explorer });
    this.icicle = element.querySelector(".icicle");
    this.zoomIn = element.querySelector(".zoom-in");
    this.zoomOut = element.querySelector(".zoom-out");
    this.zoomIn.onclick = () => this.zoom(this.selection());
    this.zoomOut.onclick = () => this.zoom(this.top.parent);
    addEventListener("resize", () => this.zoom(this.top));
  }

  show(metric) {
    this.metric = metric;
    const leaves = metric.forest.nodes.filter((node) => this.isLeaf(node) && node.item.type);
    const types = [...groupBy(leaves, (node) => [node.item.type])]
      .map(([type, nodes]) => ({ type, amount: this.sum(nodes) }))
      .filter(({ amount }) => amount > LEAST_WIDTH * metric.whole)
      .sort((a, b) => b.amount - a.amount)
      .slice(0, COLOURS);
    this.colours = new Map(types.map(({ type }, i) => [type, i]));
    const legend = types.map(({ type }, i) => el(`span.colour${i}`, type));
    fill(this.element.querySelector(".legend"), legend);
    this.zoom(metric.forest.top.children[0]);
  }

  amount(node) {
    return this.metric.amount(node, this.metric.forest) ?? 0;
  }

  sum(nodes) {
    return nodes.reduce((sum, node) => sum + this.amount(node), 0);
  }

  isLeaf(node) {
    return !node.children.some((child) => this.amount(child));
  }

  // The selected node, or its like in the tree that this chart draws.
  selection() {
    const { selected } = this.explorer;
    return selected && this.explorer.counterpart(selected, this.metric.forest);
  }

  zoom(top) {
    this.top = top;
    this.pixels = this.icicle.clientWidth;
    this.boxes = new Map();
    const elements = [];
    let [levels, squeezed] = [1, false];
    const queue = [[top, 0, 1]];
    for (const [node, left, width] of queue) {
      const level = node.depth - top.depth;
      levels = level + 1;
      elements.push(place(this.box(node, width), level, left, width));
      if (level + 1 === MOST_LEVELS) continue;
      const [own, inside] = [this.amount(node), this.sum(node.children)];
      squeezed ||= inside > own;
      let [at, slivers] = [left, 0];
      for (const child of node.children) {
        const part = (width * this.amount(child)) / Math.max(own, inside);
        if (part >= LEAST_WIDTH) {
          queue.push([child, at, part]);
          at += part;
        } else if (part) slivers += part;
      }
      if (slivers >= LEAST_WIDTH) {
        elements.push(place(el("div.box.slivers", { title: "Too small to draw" }), level + 1, at, slivers));
      }
    }
    levels += elements.at(-1).matches(".slivers");
    fill(this.icicle, elements).style.height = `${levels * LEVEL_HEIGHT}px`;
    const tied = squeezed && this.metric.forest === this.explorer.modules;
    const caption = tied && "A shared tensor is drawn under each of its owners.";
    fill(this.element.querySelector(".caption"), caption);
    this.mark();
  }

  box(node, width) {
    const { explorer, metric } = this;
    const amount = metric.spell(this.amount(node));
    const name = node === this.top ? explorer.fullName(node.item) : shortName(node);
    const letters = (width * this.pixels - 6) / LETTER_WIDTH;
    const about = [node.item.type, amount, percent(this.amount(node), metric.whole)];
    const box = el(
      "div.box",
      {
        title: printable([explorer.fullName(node.item), ...about].filter(Boolean).join(" · ")),
        onclick: () => explorer.select(node, metric.forest),
        ondblclick: () => this.zoom(node === this.top && node.depth ? node.parent : node),
      },
      letters >= Math.min(name.length, 6) && el("span", name),
      letters > name.length + amount.length + 1 && el("span.muted", amount),
    );
    if (this.isLeaf(node)) box.classList.add(`colour${this.colours.get(node.item.type) ?? "-other"}`);
    this.boxes.set(node, box);
    return box;
  }

  mark() {
    const selection = this.selection();
    for (const [node, box] of this.boxes) {
      box.classList.toggle("selected", node === selection && node.depth > 0);
      box.classList.toggle("lit", this.explorer.lit.has(node.item.fqn));
    }
    this.zoomIn.disabled = !selection || selection === this.top || !this.amount(selection);
    this.zoomOut.disabled = this.top.depth === 0;
  }
}

function place(box, level, left, width) {
  const top = `${level * LEVEL_HEIGHT}px`;
  Object.assign(box.style, { top, left: `${100 * left}%`, width: `${100 * width}%` });
  return box;
}
