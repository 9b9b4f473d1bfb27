// The table of tensors. There may be very many, so it spells only the rows that are in view.

function tensorTable(explorer) {
  const { model } = explorer;
  const linkTo = (name) => explorer.linkTo(name);
  const yesNo = (answer) => (answer ? "yes" : "no");
  const stats = (draw) => (key) => [key, (tensor) => tensor.stats?.[key], draw];
  const brokenFirst = model.tensors.toSorted((a, b) => !notFinite(a) - !notFinite(b));
  const measured = model.calls.some((call) => call.stats);
  const gradientNorm = (t) => t.grad_norm ?? (t.has_grad && measured ? Infinity : null);
  const columns = [
    ["Name", (t) => t.name, (name, t) => [linkTo(name), notFinite(t), t.aliases.map((a) => el("div.muted", "= ", linkTo(a)))]],
    ["Kind", (t) => t.kind],
    ["Shape", (t) => shape(t.shape)],
    ["Dtype", (t) => t.dtype],
    ["Layout", (t) => [t.layout, t.shared_memory && "shared memory"].filter(Boolean).join(", ") || null],
    ["Placement", (t) => t.placement?.placements.join(", ")],
    ["Trainable", (t) => t.trainable, yesNo],
    ["Gradient", (t) => t.has_grad, yesNo],
    ["Gradient norm", gradientNorm, (norm) => (norm && norm < Infinity ? figure(norm) : el("span.tag.error", norm ? "not finite" : "0"))],
    ["Count", (t) => t.numel, count],
    ["Bytes", (t) => t.bytes, size],
    ...["min", "max", "mean", "std"].map(stats(figure)),
    ...["zeros", "nan", "inf"].map(stats(count)),
  ];
  return ["Unique tensors", brokenFirst, columns, { namesOf: (t) => [t.name, ...t.aliases] }];
}
