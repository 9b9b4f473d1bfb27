// The sheet of a run: its steps, its data and its optimizers.

function startRun(article, { trainings, sources }) {
  const plots = trainings.flatMap((training) =>
    training.series.map((series) => seriesPlot(series, trainings.length > 1 && training)),
  );
  fill(article.querySelector(".plots"), plots.map((plot) => plot.element));
  const data = sources.map((view) => viewTable(view, { tally: "as it reaches the model" }));
  drawTables(article.querySelector(".tables"), [...data, groupTable(trainings)]);
}

function seriesPlot({ title, points, summary, chance, from_zero }, training) {
  const steps = points.map(({ step, value, epoch }, i) => ({
    name: `step ${count(step)}${epoch ? `, epoch ${epoch}` : ""}`,
    at: step,
    value,
    begins: i > 0 && epoch !== points[i - 1].epoch && `epoch ${epoch}`,
  }));
  const values = points.map(({ value }) => value).filter((value) => value !== null);
  const [least, most] = extent(values);
  // Only a value that explodes or vanishes needs the logarithmic scale.
  const linear = from_zero || !(least > 0 && most / least > 100);
  const heading = title[0].toUpperCase() + title.slice(1);
  const levels = { linear, fromZero: from_zero, reference: chance === null ? null : ["chance", chance] };
  const plot = new Plot(heading, steps, { zero: "0", none: "NaN, inf" }, levels);
  const whose = training && `${training.title} · ${training.facts[0]}: `;
  plot.element.append(el("figcaption.caption.muted", whose, summary));
  return plot;
}

function groupTable(trainings) {
  const optimizers = trainings.filter(({ optimizer }) => optimizer);
  const rows = optimizers.flatMap(({ optimizer, groups }) => groups.map((group, index) => ({ optimizer, index, ...group })));
  const names = (_, { folded, names }) => {
    const cell = el("div", firstFew(folded, monospace, 12));
    const all = link(`all ${count(names.length)} names`, () => fill(cell, names.map(monospace)));
    if (folded.length < names.length) cell.append(el("div", all));
    return cell;
  };
  const columns = [
    ["Optimizer", (row) => row.optimizer.type, (type, { optimizer }) => [type, optimizer.file && el("div.source.muted", sourceLine(optimizer))]],
    ["Model", (row) => row.optimizer.models.join(", ") || null],
    ["Steps", (row) => row.optimizer.steps, count],
    ["Group", (row) => row.index],
    ["Learning rate", (row) => row.lr],
    ["Weight decay", (row) => row.weight_decay],
    ["Tensors", (row) => row.names.length, count],
    ["Names", (row) => row.folded[0], names],
  ];
  const tally = `${count(optimizers.length)}, with ${count(rows.length)} group${rows.length > 1 ? "s" : ""}`;
  return ["Optimizers", rows, columns, { tally }];
}
