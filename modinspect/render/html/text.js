// Elements and numbers. All that a model names reaches the page through `el`, as text nodes.
"use strict";

// Persian, Indic scripts and emoji need their joiners. After an ASCII letter, one only hides.
const UNSEEN = /(?!(?<=[^\p{ASCII}\p{C}])[\u200c\u200d])[\p{C}\p{Zl}\p{Zp}]/gu;
const printable = (text) =>
  text.replace(UNSEEN, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

// el("td.number", {title: "…", onclick}, children...); the properties may be left out.
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child) element.append(typeof child === "string" ? printable(child) : child);
  }
  return element;
}

const link = (text, onclick) => el("button.link", { onclick }, text);

// The first few of a long list, and a button for the rest.
function firstFew(items, draw, few = 8) {
  const rest = link(`${count(items.length - few)} more`, () => {
    rest.replaceWith(fill(document.createDocumentFragment(), items.slice(few).map(draw)));
  });
  rest.classList.add("more");
  return [items.slice(0, few).map(draw), items.length > few && rest];
}

// Buttons of which one is pressed.
function choices(element, items, onchoose) {
  fill(element, items.map((item) => el("button", { onclick: () => onchoose(item) }, item.title)));
  return (chosen) =>
    items.forEach((item, i) => element.children[i].setAttribute("aria-pressed", item === chosen));
}

const WHOLE = new Intl.NumberFormat("en");

// For amounts that depend on what the reader folds or picks. A test holds these to Python's.
function scaled(amount, units) {
  let [value, step] = [Math.round(amount), 0];
  for (; value >= 999.5 && step < units.length - 1; step++) value /= 1000;
  return (step && value < 99.95 ? value.toFixed(value < 9.995 ? 2 : 1) : count(Math.round(value))) + units[step];
}

const count = (n) => (n == null ? "?" : WHOLE.format(n));
const rough = (n) => scaled(n, ["", " k", " M", " G", " T", " P", " E"]);
const size = (n) => (n == null ? "?" : scaled(n, [" B", " kB", " MB", " GB", " TB", " PB"]));
const seconds = (n) => scaled(n * 1e6, [" µs", " ms", " s"]);
const percent = (part, whole) => (part && part / whole < 0.001 ? "<0.1%" : `${((100 * part) / whole).toFixed(1)}%`);
const shape = (sizes) => (sizes ? sizes.map((n) => n ?? "?").join("×") || "scalar" : "?");
const flow = (inputs, outputs) => `${inputs.map(shape).join(", ")} → ${outputs.map(shape).join(", ")}`;
const owner = (name) => name.slice(0, Math.max(name.lastIndexOf("."), 0));

const figure = (value) => {
  const rounded = Number(value.toPrecision(4));
  return rounded && (Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e6) ? rounded.toExponential().replace("+", "") : String(rounded);
};
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const extent = (numbers) => [Math.min, Math.max].map((pick) => numbers.reduce((a, b) => pick(a, b), numbers[0] ?? 0));
const isCall = (item) => "inputs" in item;

const SPELL = { parameters: rough, FLOPs: rough, bytes: size, time: seconds };

function groupBy(items, keysOf) {
  const groups = new Map();
  for (const item of items) {
    for (const key of keysOf(item)) {
      if (groups.has(key)) groups.get(key).push(item);
      else groups.set(key, [item]);
    }
  }
  return groups;
}
